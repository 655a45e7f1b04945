"""Makes the process give large buffers back, so that its size follows what it holds and not how long it has run."""

import ctypes
import platform

import pyarrow as pa

_M_MMAP_THRESHOLD, _LARGE_BYTES = -3, 1 << 20


def give_large_buffers_back() -> None:
    """Arrow's own allocator and glibc's both keep freed memory for each thread, and a run uses many threads."""
    pa.set_memory_pool(pa.system_memory_pool())
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
