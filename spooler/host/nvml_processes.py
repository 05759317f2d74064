"""Lists the processes on a card, with any driver. It runs in the NVML helper process.

NVIDIA's binding cannot do that. It knows only the newest of three generations of these calls, which drivers below 510
lack. It also assumes entries of 24 bytes, where the oldest drivers write 16 and the first of series 535 write 32 under
the same name. Every layout starts with the pid and the memory, so only the distance between entries has to be found.
"""

import ctypes
import struct
from enum import Enum
from typing import Any

import pynvml

_START_OF_ENTRY = struct.Struct("=I4xQ")
_ENTRY_SIZES = {"_v3": (24, 32), "_v2": (24, 32), "": (16, 24)}
"""For each generation's suffix, newest first, the sizes that an entry may have, with the documented one first."""
_LARGEST_ENTRY = 64
_MOST_PID = 1 << 22
_NOT_AVAILABLE = 2**64 - 1


class Listing(Enum):
    """One of NVML's lists of processes, by the name of its function."""

    COMPUTE = "nvmlDeviceGetComputeRunningProcesses"
    GRAPHICS = "nvmlDeviceGetGraphicsRunningProcesses"
    MPS_CLIENTS = "nvmlDeviceGetMPSComputeRunningProcesses"


_libraries = ctypes.LibraryLoader(ctypes.CDLL)


def processes_on(handle: Any, listing: Listing) -> list[tuple[int, int]]:
    """The pid and the bytes of each process, with 0 where the driver does not know them. Raises an ``NVMLError``."""
    for suffix, sizes in _ENTRY_SIZES.items():
        if function := getattr(_libraries["libnvidia-ml.so.1"], listing.value + suffix, None):
            return _entries(*_call(function, handle), sizes)
    raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)


def _call(function: Any, handle: Any) -> tuple[bytes, int]:
    """Returns what the function wrote, and the number of entries in it."""
    for room in (64, 1024, 16384):
        count, buffer = ctypes.c_uint(room), ctypes.create_string_buffer(room * _LARGEST_ENTRY)
        if (code := function(handle, ctypes.byref(count), buffer)) != pynvml.NVML_ERROR_INSUFFICIENT_SIZE:
            break
    if code != pynvml.NVML_SUCCESS:
        raise pynvml.NVMLError(code)
    return buffer.raw, count.value


def _entries(data: bytes, count: int, sizes: tuple[int, ...]) -> list[tuple[int, int]]:
    """Reads the entries at the first size that makes every pid a possible one, or else at the documented size."""
    readings = [[_START_OF_ENTRY.unpack_from(data, index * size) for index in range(count)] for size in sizes]
    entries = next((each for each in readings if all(0 < pid <= _MOST_PID for pid, _ in each)), readings[0])
    return [(pid, 0 if used == _NOT_AVAILABLE else used) for pid, used in entries]
