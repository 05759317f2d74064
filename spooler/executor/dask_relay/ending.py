"""Turns the ending of a relay's process into the ending of the job that it relayed."""

from __future__ import annotations

from .. import protocol
from ..protocol import Ending, Record, Verdict

_RELAY_DIED = "its relay to Dask, or its launcher there, died, so its fate is unknown"


def relayed_ending(relay: Ending, reported: Record) -> tuple[Ending, Verdict | None]:
    """``reported`` is what the relay left in the verdict file: how the job ended on its worker, if it got to know."""
    verdict, remote = reported.verdict, reported.ending
    if not remote:
        unknown = relay._replace(exit_code=None, signal=None, cpu_seconds=0, peak_mem=0)
        return unknown, verdict if verdict and not verdict.ok else Verdict(False, protocol.RELAY_DIED, _RELAY_DIED)
    if remote.interrupted:  # even an exit code of 0 may only mean that the job obeyed the SIGTERM
        verdict = Verdict(False, protocol.WORKER_DIED, "its Dask worker was shut down under it")
    stopped = relay.stopped or remote.stopped
    return remote._replace(time=relay.time, stopped=stopped, interrupted=relay.interrupted), verdict
