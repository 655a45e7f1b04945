"""Stand-ins for accelerators, at the places where the provider looks for them."""

import subprocess
from pathlib import Path


def build_nvml(folder):
    """The folder for LD_LIBRARY_PATH. FAKE_GPUS then says which GPUs there are: see the C file."""
    source = Path(__file__).parent / "standins" / "nvml.c"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return str(folder)


def lay_out_tpus(root, nodes, pci_id="0x006f"):
    """A TPU VM's /sys and /dev, below `root`."""
    for slot, node in enumerate(nodes):
        card = root / f"sys/bus/pci/devices/{slot}"
        card.mkdir(parents=True)
        (card / "vendor").write_text("0x1ae0\n")
        (card / "device").write_text(f"{pci_id}\n")
        (root / "dev" / node).parent.mkdir(parents=True, exist_ok=True)
        (root / "dev" / node).touch()
    return root


def build_nvidia_smi(folder):
    """The folder for PATH. Its GPUs have 1,000 MiB in use for each living fake engine of the task in `folder`.

    The engines may be in another namespace, so they are known by the locks that they hold.
    """
    (program := folder / "programs/nvidia-smi").parent.mkdir()
    program.write_text(f"""#!/bin/sh
used=5
for file in $(find {folder} -name 'start-?'); do
    [ ! -e "$file-leaks" ] && flock --nonblock --shared "$file" true || used=$((used + 1000))
done
for number in 0 1; do echo "GPU-$number-${{FAKE_HOST:-ab}}, $number, $used, 580.1, Model a"; done
""")
    program.chmod(0o755)
    return str(program.parent)
