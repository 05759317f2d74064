"""Finds and reads what a job has logged: its own ``metrics.csv``, and those of Lightning's ``CSVLogger``.

A file of Lightning's counts only if it is certain to be this job's: it lies in the job's folder, or the job claimed it.
"""

import errno
import math
import os
from collections.abc import Iterator
from pathlib import Path

from spooler.client.result_rows import Row
from spooler.client.spool_client import SpoolClient
from spooler.executor.injob import lightning_claims, metrics
from spooler.model.errors import explain
from spooler.model.layout import JobFolder
from spooler.model.status import Status, seconds_of
from spooler.model.units import format_size

Points = list[tuple[float, float]]
"""A metric's (step, value) pairs, in the order in which they were logged."""

_FILE = "metrics.csv"
_DEEPEST = 3  # logs/experiment/version_0
_NOT_SEARCHED = frozenset({JobFolder.attempts.name, JobFolder.tasks.name, "calls", "checkpoints"})
_CLOCK_SLACK = 2.0
_WAY_OUT = "give the Trainer logger=CSVLogger(spooler.current.dir)"


class MetricsReader:
    """Reads the metrics of one row after another, and collects what the user should know about them.

    A job with a file of more than ``largest`` bytes gets a note in place of its metrics.
    """

    def __init__(self, client: SpoolClient, largest: int | None = None) -> None:
        self._client = client
        self._largest = largest
        self._notes: dict[str, list[str]] = {}

    def read(self, row: Row) -> dict[str, Points]:
        """Returns each metric of a job, a task or a call. Another user's job has none, since its folder is private."""
        job = row.job
        if not job.id or not (job.started or job.attempt > 1):
            return {}
        if self._client.is_anothers(job):
            self._notes["private"] = [f"the metrics of {job.user}'s jobs are private, and are left out"]
            return {}
        own = self._client.folder(job).metrics(row.call if row.is_in_chunk else None)
        try:
            found = self._read(own) if own.is_file() else {}
            found |= {name: points for name, points in self._of_lightning(job, own.parent).items() if name not in found}
        except OSError as error:
            self._note("unreadable", f"cannot read the metrics of job {job.key}: {explain(error)}")
            return {}
        if not found and job.cwd and job.started:
            shared = Path(job.cwd, "lightning_logs")
            if _changed_at(shared) >= seconds_of(job.started) and not lightning_claims.claims_of(own.parent):
                self._note("unclaimed", f"no metrics.csv in {shared} is known to be job {job.key}'s; {_WAY_OUT}")
        return found

    def notes(self) -> list[str]:
        """Returns a sentence for each kind of thing that was met, on the first job that it concerns."""
        return [first + (f" (likewise for {len(more)} more)" if more else "") for first, *more in self._notes.values()]

    def _read(self, path: Path) -> dict[str, Points]:
        if self._largest and path.stat().st_size > self._largest:
            raise OSError(errno.EFBIG, f"over {format_size(self._largest)}, so only spoolctl plot draws it", str(path))
        return metrics.read(path)

    def _note(self, kind: str, sentence: str) -> None:
        self._notes.setdefault(kind, []).append(sentence)

    def _of_lightning(self, job: Status, folder: Path) -> dict[str, Points]:
        """Joins the job's versions, oldest first. Each replaces a metric's earlier values from its first step on."""
        joined: dict[str, Points] = {}
        overlaps = False
        for path in sorted(self._lightning_files(job, folder), key=lambda path: (_changed_at(path), path)):
            for name, points in self._read(path).items():
                earlier = joined.get(name, [])
                kept = [point for point in earlier if point[0] < points[0][0]]
                overlaps |= len(kept) < len(earlier) and name != "epoch"
                joined[name] = kept + points
        if overlaps and job.attempt == 1:
            self._note(
                "overlap", f"job {job.key} has several Lightning logs of the same steps, and the last one counts"
            )
        # Lightning sorts its columns by name, and the first metric is the one that is shown by default.
        return dict(sorted(joined.items(), key=lambda item: (item[0] == "epoch", "loss" not in item[0].lower())))

    def _lightning_files(self, job: Status, folder: Path) -> set[Path]:
        submitted = seconds_of(job.submitted) if job.submitted else 0
        found = {path for path in _versions_in(folder.resolve(), _DEEPEST) if _changed_at(path) >= submitted}
        ended = seconds_of(job.ended) if job.ended else math.inf
        for claim in lightning_claims.claims_of(folder):
            if (path := claim.metrics) in found:
                continue
            earliest = max(claim.since - _CLOCK_SLACK, _changed_at(claim.saved))
            if claim.is_alone and earliest <= _changed_at(path) <= ended + _CLOCK_SLACK:
                found.add(path)
            elif claim.saved.is_file():
                found.add(claim.saved)
            elif path.is_file():
                self._note("shared", f"{path} is left out of job {job.key}, since another run wrote it; {_WAY_OUT}")
        return found


def thinned(points: Points, most: int) -> Points:
    """Reduces a curve to about ``most`` points, among them its first and its last.

    Each stretch keeps its lowest, its highest and its first NaN, so a spike or a divergence still shows.
    """
    if len(points) <= most:
        return points
    values, size = [value for _, value in points], math.ceil(len(points) / most * 2)
    kept = {0, len(points) - 1}
    for start in range(0, len(points), size):
        stretch = range(start, min(start + size, len(points)))
        if numbers := [at for at in stretch if not math.isnan(values[at])]:
            kept |= {min(numbers, key=values.__getitem__), max(numbers, key=values.__getitem__)}
        if len(numbers) < len(stretch):
            kept.add(next(at for at in stretch if math.isnan(values[at])))
    return [points[at] for at in sorted(kept)]


def _versions_in(folder: Path, depth: int) -> Iterator[Path]:
    """Yields each ``version_*/metrics.csv`` below a folder. It follows no link, which could lead to shared logs."""
    try:
        with os.scandir(folder) as entries:
            names = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
    except OSError:
        return
    for name in names:
        if name.startswith("version_") and (folder / name / _FILE).is_file():
            yield folder / name / _FILE
        elif depth > 1 and name not in _NOT_SEARCHED and not name.startswith("."):
            yield from _versions_in(folder / name, depth - 1)


def _changed_at(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0
