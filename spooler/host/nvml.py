"""``python -m spooler.host.nvml``: for each line on stdin, one line of JSON that describes the GPUs.

NVML gets a process of its own because a sick card can hang a call, and because only a new process loads a new driver's
library and lets go of the old one.
"""

import contextlib
import json
import sys
from typing import Any

import pynvml


def _card(index: int) -> dict[str, Any]:
    card: dict[str, Any] = {"index": index}
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        card |= {"uuid": pynvml.nvmlDeviceGetUUID(handle), "name": pynvml.nvmlDeviceGetName(handle)}
        card["minor"] = _if_supported(pynvml.nvmlDeviceGetMinorNumber, handle)
        memory = _if_supported(pynvml.nvmlDeviceGetMemoryInfo, handle)
        card |= {"mem": memory and memory.total, "used": memory and memory.used}
        with contextlib.suppress(pynvml.NVMLError):  # only for the eyes, so no reason to give up a card
            card["busy"] = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
        processes = _if_supported(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or ()
        card["processes"] = [(process.pid, process.usedGpuMemory or 0) for process in processes]
        kind = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        if _if_supported(pynvml.nvmlDeviceGetTotalEccErrors, handle, *kind):
            card["trouble"] = "it has had uncorrected memory errors since its last reset"
    except pynvml.NVMLError as error:
        card["trouble"] = f"NVML says: {error}"
    return card


def _if_supported(function: Any, *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_NoPermission, pynvml.NVMLError_FunctionNotFound):
        return None


def main() -> None:
    try:
        pynvml.nvmlInit()
        while sys.stdin.readline():
            print(json.dumps({"cards": [_card(index) for index in range(pynvml.nvmlDeviceGetCount())]}), flush=True)
        pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        print(json.dumps({"error": f"NVML says: {error}"}), flush=True)


if __name__ == "__main__":
    main()
