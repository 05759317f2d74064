"""Reads a drop to find what kind it is, whether it lacks anything, and how it is to be run.

This runs with the owner's rights. A drop is whatever a user put there, so it is read as text, up to a limit, and only
where it is a regular file.
"""

import os
import stat
from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path, PurePath

from spooler.daemon.store.job_spec import JobSpec
from spooler.executor.system import disk
from spooler.host.account import Account
from spooler.model import following
from spooler.model.checkout import Git
from spooler.model.directory import pattern_in
from spooler.model.errors import SpoolError, explain, quote
from spooler.model.layout import JobFolder
from spooler.model.options import Options, parse_options
from spooler.model.sbatch import SbatchCall
from spooler.model.script import is_script, read_script
from spooler.model.shell_tools import calls_from_json, calls_in
from spooler.model.submission import Environment, Submission
from spooler.model.sweep import read_lines
from spooler.model.text import MAX_TOML, parse_toml, read_start

_PARTS = (
    JobFolder.manifest,
    JobFolder.submission,
    JobFolder.environment,
    JobFolder.function,
    JobFolder.argument,
    JobFolder.map,
)


class Incomplete(SpoolError):
    """Something that the drop needs is not there, and may yet come."""

    def __init__(self, message: str, options: Options | None = None) -> None:
        super().__init__(message)
        self.options = options or Options()


@dataclass(frozen=True)
class Drop:
    """What a drop asks for: its kind of job, its spec, and the notes for its status."""

    kind: str
    spec: JobSpec = field(default_factory=JobSpec)
    notes: tuple[str, ...] = ()
    pool: tuple[str, int] | None = None
    git: Git | None = None


def is_own_folder(entry: Path | str, uid: int) -> bool:
    found = os.lstat(entry)
    return stat.S_ISDIR(found.st_mode) and found.st_uid == uid


def _as_named(name: str) -> str:
    return name


def read_drop(entry: Path, uid: int, find: Callable[[str], str] = _as_named) -> Drop:
    """Reads a drop, or raises a SpoolError that says why it cannot run as it is.

    ``find`` gives the present name of a file that the drop names.
    """
    try:
        found = _own(entry, uid)
        if stat.S_ISDIR(found.st_mode):
            return _read_bundle(JobFolder(entry), uid, find)
        if stat.S_ISLNK(found.st_mode):
            raise SpoolError(f"{entry.name} is a symbolic link; drop the file or the folder itself")
        if not stat.S_ISREG(found.st_mode):
            raise SpoolError(f"{entry.name} is neither a file nor a folder")
        if not found.st_size:
            raise Incomplete(f"{entry.name} is empty")
        drop = _read_file(entry)
    except OSError as error:
        name = PurePath(error.filename or entry).name
        raise SpoolError(f"cannot read {name}: {error.strerror or explain(error)}") from None
    if set(drop.spec.options.files) - {entry.name}:
        raise SpoolError(f"{entry.name} lists files, which only a folder can hold; drop a folder with a job.toml")
    return drop


def _own(path: Path | str, uid: int) -> os.stat_result:
    if (found := os.lstat(path)).st_uid != uid:
        raise SpoolError(
            f"{os.path.basename(path)} belongs to uid {found.st_uid}, not to the inbox's owner; "
            "copy it in without -a or -p"
        )
    return found


def _read_file(entry: Path) -> Drop:
    if entry.suffix.lower() == ".toml":
        options = _read_options(entry)
        if not options.command:
            raise SpoolError(f'{entry.name} has no command; add a line such as command = "python train.py"')
        return Drop("command", _with_shell_calls(JobSpec(options), None))
    if is_script(entry):
        return _read_script(entry, (), JobSpec())
    raise SpoolError(
        f"{entry.name} is not a job: drop a folder, a .toml file, or a script (.sh, .py or with a #! line)"
    )


def _read_options(manifest: Path | str) -> Options:
    return _parse_options(read_start(manifest, MAX_TOML + 1), os.path.basename(manifest))


@lru_cache(maxsize=4)  # a drop may be read twice, and drops that come together are often alike
def _parse_options(data: bytes, name: str) -> Options:
    table = parse_toml(data, name)
    try:
        return parse_options(table)
    except SpoolError as error:
        raise SpoolError(f"{name}: {error}") from None


def _read_script(
    path: Path, arguments: tuple[str, ...], spec: JobSpec, notes: tuple[str, ...] = (), call: SbatchCall | None = None
) -> Drop:
    script = read_script(path, spec.options, call)
    spec = replace(
        spec,
        options=script.options,
        script=(path.name, *arguments),
        script_interpreter=script.interpreter,
        is_for_slurm=script.is_for_slurm,
        slurm=script.slurm,
    )
    if not spec.shell_calls:
        spec = replace(spec, shell_calls=calls_in([*script.interpreter, str(path)], None, str(path)))
    return Drop("script", spec, (*script.notes, *notes))


def _with_shell_calls(spec: JobSpec, folder: JobFolder | None) -> JobSpec:
    """Finds a command's calls of conda and modules, unless a client has. Only the drop's own scripts are read."""
    if spec.shell_calls or not spec.options.command:
        return spec
    calls = calls_in(spec.words(), folder.where if folder and spec.options.cwd in (None, ".") else None)
    return replace(spec, shell_calls=calls) if calls else spec


def _parts_of(folder: JobFolder, uid: int) -> dict[str, os.stat_result]:
    """Stats the bundle's known files, by path. Raises a SpoolError for one that is not the inbox owner's."""
    return {path: _own(path, uid) for path in map(folder.at, _PARTS) if disk.is_there(path)}


def _manifest_of(folder: JobFolder, parts: Container[str], uid: int) -> str | None:
    """The path of the bundle's job.toml, if it has one.

    Any case of the name will do, since the folder may come from a filesystem that ignores case. A client's drop is not
    searched for other spellings.
    """
    if folder.at(JobFolder.manifest) in parts:
        return folder.at(JobFolder.manifest)
    others = () if folder.at(JobFolder.submission) in parts else os.listdir(folder.where)
    if name := min((name for name in others if name.lower() == JobFolder.manifest.name), default=None):
        _own(f"{folder.where}/{name}", uid)
    return name and f"{folder.where}/{name}"


def _read_bundle(folder: JobFolder, uid: int, find: Callable[[str], str]) -> Drop:
    parts = _parts_of(folder, uid)
    manifest = _manifest_of(folder, parts, uid)
    spec = JobSpec(_read_options(manifest) if manifest else Options())
    pool = git = None
    notes: tuple[str, ...] = ()
    if (path := folder.at(JobFolder.submission)) in parts:
        sent = Submission.read(path)
        # A copy of a job's folder has no environment file, so it runs in its owner's login environment.
        environment = Environment.read(path) if (path := folder.at(JobFolder.environment)) in parts else None
        added = sent.options._replace(env=environment.given, notify=environment.notify) if environment else sent.options
        options, pool = spec.options if added == Options() else spec.options.overridden_by(added), sent.pool
        # The job.toml of a copied folder may have been given another cwd.
        pattern = sent.cwd_pattern if (options.cwd or "").endswith(sent.cwd_pattern) else ""
        # What the client found holds only for the environment that it sent.
        calls, notes = (calls_from_json(sent.shell_calls), sent.notes) if environment else ((), ())
        spec = JobSpec(
            options,
            python=sent.interpreter,
            umask=sent.umask,
            environment=environment,
            cwd_pattern=pattern,
            shell_calls=calls,
            ulimits=sent.ulimits,
            checkout=sent.checkout,
            script_in_project=sent.script_in_project,
            interactive=sent.interactive,
        )
        git = sent.git if environment or options.snapshot else None  # or it tells of an earlier submit
        if sent.script:
            script = folder.path / find(PurePath(sent.script[0]).name)
            call = SbatchCall(*sent.sbatch) if sent.sbatch else None
            return replace(_read_script(script, sent.script[1:], spec, notes, call), git=git)
    pickles = folder.at(JobFolder.function), folder.at(JobFolder.argument)
    if spec.options.command and parts.keys() >= set(pickles):
        raise SpoolError("the folder has both a function and, in job.toml, a command; keep one of them")
    if not spec.options.command:
        if parts.keys().isdisjoint(pickles):
            raise Incomplete("the folder has neither function and argument nor a job.toml with a command", spec.options)
        for path in pickles:
            found = parts.get(path)
            if found and stat.S_ISLNK(found.st_mode):
                found = following.stat(path)
            if not found or not found.st_size:
                raise Incomplete(f"{os.path.basename(path)} is {'empty' if found else 'missing'}", spec.options)
            if not stat.S_ISREG(found.st_mode):
                raise SpoolError(f"{os.path.basename(path)} is not a regular file")
    if missing := [name for name in spec.options.files if not following.stat(folder.path / find(name))]:
        raise Incomplete(f"{missing[0]}, which files lists, is missing", spec.options)
    if (each := spec.options.each) and not each.startswith(("/", "~")) and not following.stat(folder.path / find(each)):
        raise Incomplete(f"{each}, which each names, is missing", spec.options)
    if spec.options.chunksize and not spec.options.command and not following.stat(folder.inputs):
        raise SpoolError("chunksize needs calls to put in chunks; use spool.map or spool.sweep")
    return Drop("command" if spec.options.command else "function", _with_shell_calls(spec, folder), notes, pool, git)


def with_cwd_pattern(entry: Path, spec: JobSpec, account: Account) -> JobSpec:
    """Returns the spec with the part of its ``cwd`` that has placeholders, unless a client has settled that."""
    if spec.python or "{" not in (cwd := spec.options.cwd or ""):
        return spec
    return replace(spec, cwd_pattern=pattern_in(cwd, lambda path: following.is_dir(entry / account.expand(path))))


def path_of_each(entry: Path, options: Options, account: Account) -> Path:
    assert options.each
    start = entry if following.is_dir(entry) else Path(account.expand(options.cwd or ""))
    if not (path := start / account.expand(options.each)).is_absolute():
        raise SpoolError(f"each = {quote(options.each)} is not in the drop; give its full path, or drop a folder")
    return path


def read_each(entry: Path, options: Options, account: Account) -> list[str]:
    try:
        return read_lines(path_of_each(entry, options, account)) if options.each else []
    except OSError as error:
        raise SpoolError(f"each: cannot read {options.each}: {error.strerror}") from None
