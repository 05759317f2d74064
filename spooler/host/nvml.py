"""The helper process that describes the GPUs, with one line of JSON for each line on its stdin.

NVML gets a process of its own because a faulty card can hang a call, and because only a new process loads a new
driver's library and releases the old one. It has the daemon's rights.

A daemon of 0.1.0 still runs ``python -m spooler.host.nvml`` after an upgrade, and fails on a key that it does not know.
It sends empty lines, so only a line with text on it gets the later keys.
"""

import contextlib
import json
import sys
from typing import Any

import pynvml

from spooler.host.nvml_processes import Listing, processes_on

_newest_sample: dict[str, int] = {}
"""For each card's UUID, the time of the latest sample of a process's load that has been reported."""


def _card(index: int, in_full: bool) -> dict[str, Any]:
    card: dict[str, Any] = {"index": index}
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        card |= {"uuid": pynvml.nvmlDeviceGetUUID(handle), "name": pynvml.nvmlDeviceGetName(handle)}
        card["minor"] = _if_supported(pynvml.nvmlDeviceGetMinorNumber, handle)
        memory = _if_supported(pynvml.nvmlDeviceGetMemoryInfo, handle)
        card |= {"mem": memory and memory.total, "used": memory and memory.used, "busy": _load(handle)}
        card["processes"] = _if_supported(processes_on, handle, Listing.COMPUTE) or []
        kind = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        if _if_supported(pynvml.nvmlDeviceGetTotalEccErrors, handle, *kind):
            card["trouble"] = "it has had uncorrected memory errors since its last reset"
        if in_full:
            for key, listing in (("graphics", Listing.GRAPHICS), ("mps_clients", Listing.MPS_CLIENTS)):
                with contextlib.suppress(pynvml.NVMLError):
                    card[key] = processes_on(handle, listing)
            card["loads"] = _loads_by_pid(handle, card["uuid"])
    except pynvml.NVMLError as error:
        card["trouble"] = f"NVML says: {error}"
    return card


def _if_supported(function: Any, *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_NoPermission, pynvml.NVMLError_FunctionNotFound):
        return None


def _load(handle: Any) -> int | None:
    """How busy the card or its video engines are, in percent. An error here does not take the card out of service."""
    try:
        load = int(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu)
    except pynvml.NVMLError:
        return None
    for engine in (pynvml.nvmlDeviceGetEncoderUtilization, pynvml.nvmlDeviceGetDecoderUtilization):
        with contextlib.suppress(pynvml.NVMLError):
            load = max(load, engine(handle)[0])
    return load


def _loads_by_pid(handle: Any, uuid: str) -> list[tuple[int, float]] | None:
    """How busy each process has kept the card since the last call, in percent. None if the driver does not tell."""
    try:
        samples = pynvml.nvmlDeviceGetProcessUtilization(handle, _newest_sample.get(uuid, 0))
    except pynvml.NVMLError_NotFound:  # no process has used it since
        return []
    except pynvml.NVMLError:
        return None
    loads: dict[int, list[int]] = {}
    for sample in samples:
        _newest_sample[uuid] = max(_newest_sample.get(uuid, 0), sample.timeStamp)
        loads.setdefault(sample.pid, []).append(min(100, max(sample.smUtil, sample.encUtil, sample.decUtil)))
    return [(pid, sum(each) / len(each)) for pid, each in loads.items()]


def main() -> None:
    try:
        pynvml.nvmlInit()
        while request := sys.stdin.readline():
            cards = [_card(index, in_full=bool(request.strip())) for index in range(pynvml.nvmlDeviceGetCount())]
            print(json.dumps({"cards": cards}), flush=True)
        pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        print(json.dumps({"error": f"NVML says: {error}"}), flush=True)


if __name__ == "__main__":
    main()
