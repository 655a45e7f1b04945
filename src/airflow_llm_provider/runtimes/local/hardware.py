"""A machine's accelerators: which there are, which can work together, and how an engine is kept to some."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import pynvml

from airflow_llm_provider.errors import EngineError
from airflow_llm_provider.types import Accelerator

log = logging.getLogger(__name__)

_GOOGLE = "0x1ae0"
# As JAX knows them. Google's network cards and disks have the same vendor.
_TPU_PCI_IDS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}
_TPU_SHAPES = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1"}
_TPU_FIRST_PORT = 8476


@dataclass(frozen=True)
class Device:
    """A GPU, a MIG slice of one, or a TPU chip."""

    #: As ``nvidia-smi`` or libtpu counts. A slice has its GPU's number.
    number: int
    uuid: str

    @property
    def is_slice(self) -> bool:
        return self.uuid.startswith("MIG-")


Group = tuple[Device, ...]


class Hardware:
    """The devices that a task may use. This class itself stands for a worker without any."""

    accelerator: ClassVar[Accelerator] = "cpu"
    #: What to tell someone who asks for more than there is.
    limits: ClassVar[str] = ""
    devices: Sequence[Device] = ()

    def groups(self, free: Sequence[Device], size: int) -> list[Group]:
        """Make as many separate groups as possible, each of devices that can work together."""
        return []

    def variables(self, group: Group) -> Mapping[str, str | None]:
        """Return the environment that keeps a process to these devices. None removes a variable."""
        return {}


class Gpus(Hardware):
    accelerator = "gpu"
    limits = "CUDA_VISIBLE_DEVICES limits what it may use, and a replica can't span MIG slices."

    def __init__(self, env: Mapping[str, str]) -> None:
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            if error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED):
                return
            raise EngineError(
                f"NVIDIA's driver fails on {os.uname().nodename} ({error}). See what nvidia-smi says."
            ) from error
        try:
            handles = dict(_handles())
            found = [device for number, handle in handles.items() for device in _parts(number, handle)]
            self._numbered = [device.number for device in found if not device.is_slice] == list(range(len(found)))
            self._only_slice = len(found) == 1 and found[0].is_slice
            visible = env.get("CUDA_VISIBLE_DEVICES")
            self.devices = found if visible is None else list(dict.fromkeys(_visible(found, visible)))
            by_number = visible and any(entry.strip().isdecimal() for entry in visible.split(","))
            ambiguous = by_number and env.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID" and len(self.devices) < len(found)
            if ambiguous and len({pynvml.nvmlDeviceGetName(handle) for handle in handles.values()}) > 1:
                raise EngineError(
                    f"CUDA_VISIBLE_DEVICES={visible} could mean two things: this worker's GPUs differ, and CUDA counts "
                    "the fastest first. Set CUDA_DEVICE_ORDER=PCI_BUS_ID to count as nvidia-smi does, or give UUIDs."
                )
        finally:
            pynvml.nvmlShutdown()

    def groups(self, free: Sequence[Device], size: int) -> list[Group]:
        able = [device for device in free if size == 1 or not device.is_slice]
        return [tuple(able[start : start + size]) for start in range(0, len(able) - size + 1, size)]

    def variables(self, group: Group) -> Mapping[str, str | None]:
        if self._only_slice:  # Many of vLLM's releases fail on a slice's UUID, and there is nothing else to hide.
            return {"CUDA_VISIBLE_DEVICES": None}
        # Many engines take only numbers. CUDA's are NVML's in this order, unless a GPU is sliced or lost.
        names = (str(device.number) if self._numbered else device.uuid for device in group)
        return {"CUDA_VISIBLE_DEVICES": ",".join(names), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


class Tpus(Hardware):
    accelerator = "tpu"
    limits = "TPU_VISIBLE_CHIPS limits what it may use, and a replica takes 1, 2 or 4 neighbouring chips, or all."

    def __init__(self, env: Mapping[str, str], root: Path = Path("/")) -> None:
        vendors = (path for path in root.glob("sys/bus/pci/devices/*/vendor") if path.read_text().strip() == _GOOGLE)
        if not any(path.with_name("device").read_text().strip() in _TPU_PCI_IDS for path in vendors):
            return
        # A container sees all of the machine's PCI devices, but has nodes only for those that it was given.
        self._count = len(list(root.glob("dev/accel[0-9]*")) or list(root.glob("dev/vfio/[0-9]*")))
        visible = env.get("TPU_VISIBLE_CHIPS")
        allowed = [n for n in range(self._count) if visible is None or str(n) in map(str.strip, visible.split(","))]
        self.devices = [Device(number, f"TPU-{number}") for number in allowed]

    def groups(self, free: Sequence[Device], size: int) -> list[Group]:
        if size != self._count and size not in _TPU_SHAPES:
            return []
        blocks = (tuple(block) for _, block in itertools.groupby(free, lambda device: device.number // size))
        return [block for block in blocks if len(block) == size]

    def variables(self, group: Group) -> Mapping[str, str | None]:
        if len(group) == self._count:
            return {}
        port = _TPU_FIRST_PORT + group[0].number
        return {
            "TPU_VISIBLE_CHIPS": ",".join(str(device.number) for device in group),
            # Ray sets the first name of each pair, and JAX the second.
            **dict.fromkeys(("TPU_CHIPS_PER_HOST_BOUNDS", "TPU_CHIPS_PER_PROCESS_BOUNDS"), _TPU_SHAPES[len(group)]),
            **dict.fromkeys(("TPU_HOST_BOUNDS", "TPU_PROCESS_BOUNDS"), "1,1,1"),
            "TPU_PROCESS_PORT": str(port),
            "TPU_PROCESS_ADDRESSES": f"localhost:{port}",
            "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        }


def find_hardware(wanted: Sequence[str], runtime_env: Mapping[str, str]) -> Hardware:
    """Find the first kind of accelerator that the machine has and the engine can use, or else the CPU."""
    env = {**os.environ, **runtime_env}
    for kind in (Tpus, Gpus):
        if kind.accelerator in wanted and (found := kind(env)).devices:
            return found
    return Hardware()


def xla_cache(folder: Path) -> dict[str, str]:
    """Return the variables with which a TPU's programs, which take minutes to compile, are kept for the next run."""
    return {"JAX_COMPILATION_CACHE_DIR": str(folder / "jax"), "VLLM_XLA_CACHE_PATH": str(folder / "vllm-xla")}


def _handles() -> Iterator[tuple[int, Any]]:
    for number in range(pynvml.nvmlDeviceGetCount()):
        try:
            yield number, pynvml.nvmlDeviceGetHandleByIndex(number)
        except pynvml.NVMLError as error:
            log.warning("GPU %d can't be used: %s.", number, error)


def _parts(number: int, handle: Any) -> list[Device]:
    """Return the GPU itself, or in MIG mode its slices."""
    parts = [handle]
    with contextlib.suppress(pynvml.NVMLError):  # Most GPUs have no such mode.
        if pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            parts = []
            for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
                with contextlib.suppress(pynvml.NVMLError):  # An empty slot.
                    parts.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot))
    return [Device(number, pynvml.nvmlDeviceGetUUID(part)) for part in parts]


def _visible(found: Sequence[Device], visible: str) -> Iterator[Device]:
    """Read the list as CUDA does: numbers or the beginnings of UUIDs, up to the first entry that is neither."""
    for entry in map(str.strip, visible.split(",")):
        named = [device for device in found if entry and device.uuid.lower().startswith(entry.lower())]
        meant = named if len(named) == 1 else [device for device in found if entry == str(device.number)]
        if not meant:
            if entry not in ("", "-1"):
                log.warning("CUDA_VISIBLE_DEVICES holds %r, which is no GPU here, and so ends there.", entry)
            return
        yield from meant
