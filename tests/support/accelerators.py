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
