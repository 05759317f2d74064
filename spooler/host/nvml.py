"""The helper process that describes the GPUs, with one line of JSON for each line on its stdin.

NVML gets a process of its own because a faulty card can hang a call, and because only a new process loads a new
driver's library and releases the old one. It has the daemon's rights.

A daemon from before an upgrade still runs ``python -m spooler.host.nvml``, so that name and the JSON must not change.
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
        # This is only displayed, so an error here does not take the card out of service.
        with contextlib.suppress(pynvml.NVMLError):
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
