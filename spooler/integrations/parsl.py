"""Defines ``SpoolExecutor``, a Parsl executor whose tasks are jobs on the spool."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from spooler.client.job import Job
from spooler.client.spool import Spool
from spooler.client.subscriber import log
from spooler.executor.serialization.exceptions import summary
from spooler.integrations.killing import kill_all
from spooler.model.errors import SpoolError, quote, suggest
from spooler.model.extras import needs
from spooler.model.options import ALL_DEFAULTS, OPTIONS, find_option

with needs("parsl"):
    from parsl.app.errors import AppException
    from parsl.data_provider.staging import Staging
    from parsl.executors.base import ParslExecutor
    from parsl.executors.errors import InvalidResourceSpecification
    from parsl.utils import RepresentationMixin

__all__ = ["SpoolExecutor"]

_RESOURCES = {  # Parsl's key: the option, and the unit that Parsl implies
    "cores": ("cpus", ""),
    "memory": ("mem", "M"),
    "gpus": ("gpus", ""),
    "priority": ("priority", ""),
    "running_time_min": ("time", "m"),
}
_NOT_ONE_CALL = ("command", "files", "array", "param", "each", "chunksize")


class _Options(dict[str, Any]):
    """An executor's options. Parsl writes their ``repr`` into its log, so that leaves out the secret values."""

    def __repr__(self) -> str:
        return repr({key: "..." if OPTIONS[find_option(key)].is_secret else value for key, value in self.items()})


class SpoolExecutor(ParslExecutor, RepresentationMixin):
    """A Parsl executor that runs each try of an app as a job.

        parsl.load(Config(executors=[SpoolExecutor(options={"mem": "2G"})]))

    ``options`` are those of every job, and an app's resource specification overrides them. ``path``, ``max_workers``
    and ``snapshot`` are those of ``spooler.Spool``, and the other parameters are Parsl's own.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        label: str = "spool",
        options: Mapping[str, Any] | None = None,
        max_workers: int | None = None,
        snapshot: bool | str = True,
        storage_access: Sequence[Staging] | None = None,
        working_dir: str | None = None,
    ) -> None:
        super().__init__()
        self.path, self.label, self.options = path, label, _Options(options or {})
        self.max_workers, self.snapshot = max_workers, snapshot
        self.storage_access, self.working_dir = storage_access, working_dir
        spool = Spool(path, max_workers=max_workers, snapshot=snapshot).options(no_default=ALL_DEFAULTS)
        spool = spool.options(**self.options)
        if wrong := [key for key in _NOT_ONE_CALL if getattr(spool._options, key)]:
            raise SpoolError(f"the option {wrong[0]} does not apply to an app, which is one call; leave it out")
        # Every app imports Parsl, which takes a second.
        self._spool = spool.options(preload=["parsl", *spool._options.preload])
        self._live: dict[Job[Any], None] = {}
        self._submitting = threading.Lock()

    def submit(  # type: ignore[override]  # so that an app may have a keyword called func
        self, func: Callable[..., Any], resource_specification: dict[str, Any], /, *args: Any, **kwargs: Any
    ) -> Future[Any]:
        """Queues one try of an app, and returns a future for it. Parsl calls this.

        The resource specification may have ``cores``, ``memory`` (in MB), ``gpus``, ``priority`` and
        ``running_time_min``.
        """
        spool = self._spool.options(**_limits(resource_specification or {}))
        with self._submitting:
            job = spool.submit(func, *args, **kwargs)
            self._live[job] = None
        future: Future[Any] = Future()
        future.parsl_executor_task_id = job.id  # type: ignore[attr-defined]
        future.set_running_or_notify_cancel()
        job.add_done_callback(partial(self._copy_outcome, future))
        return future

    def shutdown(self) -> None:
        """Kills the jobs that are still live, as Parsl's own executors end their workers."""
        with self._submitting:
            self._spool.shutdown(wait=False)
        wait(kill_all(list(self._live), partial(log.warning, "%s")))
        super().shutdown()

    def _copy_outcome(self, future: Future[Any], job: Any) -> None:
        del self._live[job]
        try:
            value = job.result()
        except Exception as error:
            future.set_exception(error)
        except BaseException as error:  # Parsl would let it through, and leave the app's future waiting for ever
            failure = AppException(f"job {job.id} raised {summary(error)}")
            failure.__cause__ = error
            future.set_exception(failure)
        else:
            future.set_result(value)


def _limits(resources: Mapping[str, Any]) -> dict[str, Any]:
    """Translates a Parsl resource specification into options."""
    if unknown := sorted(resources.keys() - _RESOURCES.keys(), key=str):
        keys = {option: key for key, (option, _) in _RESOURCES.items()}  # cpus is nearer to gpus than to cores
        advice = suggest(keys.get(unknown[0], str(unknown[0])), _RESOURCES)
        raise InvalidResourceSpecification(set(unknown), f"The spool has no resource {quote(unknown[0])}; {advice}")
    limits = {}
    for key, value in resources.items():
        option, unit = _RESOURCES[key]
        if value is None:
            continue
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise InvalidResourceSpecification({key}, f"{key} = {quote(value)} is not a number")
        limits[option] = f"{value:f}{unit}" if unit else value
        try:
            OPTIONS[option].parse(limits[option])
        except ValueError as error:
            cause = "is too small or too large" if unit else error  # the parser would advise a unit
            raise InvalidResourceSpecification({key}, f"{key} = {value} {cause}") from None
    return limits
