"""Writes a drop just as any program could: a folder is filled under a hidden name, synced, and renamed into view."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import tomli_w

from spooler.client import git
from spooler.client.boxes import inbox_for_drop, own_boxes
from spooler.client.drops.outer_copy import OuterCopy
from spooler.model import durable
from spooler.model.checkout import checkout_of
from spooler.model.errors import SpoolError, explain
from spooler.model.interpreter import as_submitted, can_run
from spooler.model.layout import JobFolder, Layout
from spooler.model.option_parsers import is_scheduler_file
from spooler.model.options import Options, parse_options
from spooler.model.submission import Environment, Submission
from spooler.model.sweep import MAX_LIST, lines_in
from spooler.model.target import TICKET_PREFIX
from spooler.model.text import is_unicode
from spooler.model.ulimits import Ulimits

_SUBMITTERS_OWN = {
    *("LISTEN_FDS", "LISTEN_PID", "LISTEN_FDNAMES", "NOTIFY_SOCKET", "WATCHDOG_PID", "WATCHDOG_USEC"),
    *("_", "PWD", "OLDPWD", "TMUX", "TMUX_PANE", "STY", "SSH_TTY", "GPG_TTY", "PMI_FD"),
    "PYTEST_CURRENT_TEST",  # or each test would need a warm interpreter of its own
}
_SUBMITTERS_PREFIXES = ("SPOOL_", "JPY_")
_RUNNERS = r"python[\d.]*|(ba|z|da)?sh|Rscript|julia|perl|node|torchrun|mpirun|uv|env|nice|time"
_SIGNS_OF_TOOLS = ("activate", "module", "ml ", ".sh", "PYTHONPATH")
_LONG = 8000  # keeps job.toml within its size
_SCRIPT_SUFFIXES = (".py", ".sh", ".R", ".jl", ".pl", ".js")


def drop_command(
    layout: Layout, options: Options, pool: tuple[str, int] | None = None, interactive: str = "", ticket: str = ""
) -> str:
    """Writes the drop for a command, and returns its ticket once it is safe on the disk."""
    words = words_of(options)
    options = with_absolute_paths(options._replace(name=options.name or name_of(options)))
    with new_drop(layout, ticket) as folder:
        return commit_drop(layout, folder, options, own_environment(), pool=pool, words=words, interactive=interactive)


def drop_script(layout: Layout, options: Options, script: Path, arguments: Sequence[str]) -> str:
    """Writes the drop for a script, and returns its ticket once it is safe on the disk.

    The job runs a copy, so that editing the script does not change jobs that wait.
    """
    from spooler.model.script import read_script  # a plain submit does not pay for it

    check_script_name(script.name)
    header = read_script(script, options)
    options, environment = with_absolute_paths(header.options), own_environment()
    if not header.interpreter or "python" in header.interpreter[0]:  # the copy must still find the modules beside it
        paths = [str(script.resolve().parent), environment.get("PYTHONPATH", "")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    with new_drop(layout) as folder:
        durable.create(
            folder.path / script.name, script.read_bytes(), script.stat().st_mode & 0o777 | 0o600, synced=False
        )
        words = [*header.interpreter, str(script.absolute())] if header.interpreter else []
        return commit_drop(
            layout,
            folder,
            options,
            environment,
            script=(script.name, *arguments),
            words=words,
            original=str(script.absolute()),
        )


def check_script_name(name: str) -> None:
    names = JobFolder(Path())
    if name in (names.manifest.name, names.submission.name, names.environment.name, names.each.name):
        raise SpoolError(f"a script cannot be called {name}, since the spool uses that name; rename it")


def words_of(options: Options) -> Sequence[str]:
    assert options.command
    return ["bash", "-c", options.command] if isinstance(options.command, str) else options.command


def own_environment() -> dict[str, str]:
    """Returns the variables of this process that a job should inherit."""
    raw = getattr(os.environ, "_data", os.environ)  # decoding it anew would be a fifth of a submit
    return dict(_inherited_from(*raw.items()))


@lru_cache(maxsize=1)
def _inherited_from(*variables: tuple[str | bytes, str | bytes]) -> dict[str, str]:
    return inherited({os.fsdecode(name): os.fsdecode(value) for name, value in variables})


def inherited(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the environment without what belongs to the submitter's terminal, notebook, service or outer job."""
    outer_jobs = _set_for_outer_job(environment)
    kept = {name: value for name, value in environment.items() if f"{name}={value}" not in outer_jobs}
    kept = {name: value for name, value in kept.items() if name and name not in _SUBMITTERS_OWN}
    kept = {name: value for name, value in kept.items() if not name.startswith(_SUBMITTERS_PREFIXES)}
    if "SPOOL_JOB_ID" in environment:  # what the spool set for the outer job's cards, and for its #SBATCH lines
        kept = {name: value for name, value in kept.items() if not name.startswith(("SLURM_", "CUDA_VISIBLE_DEVICES"))}
        if scratch := environment.get("SLURM_TMPDIR"):  # which is deleted when the outer job ends
            in_scratch = re.compile(f"{re.escape(scratch)}(/[^:]*)?")
            kept = {name: value for name, value in kept.items() if not in_scratch.fullmatch(value)}
    if "SPOOL_BASH_ENV" in environment and kept.get("BASH_ENV", "").endswith("/launch/shell/functions.sh"):
        del kept["BASH_ENV"]  # the spool put it in the place of the outer job's own
        kept |= {"BASH_ENV": own} if (own := environment["SPOOL_BASH_ENV"]) else {}
    if kept.get("LC_CTYPE") == "C.UTF-8" and b"LC_CTYPE=" not in Path("/proc/self/environ").read_bytes():
        del kept["LC_CTYPE"]  # Python put it there, on finding no locale
    if any(name in kept.get("MPLBACKEND", "").lower() for name in ("inline", "ipympl", "nbagg")):  # needs the notebook
        del kept["MPLBACKEND"]
    return kept


def _set_for_outer_job(environment: Mapping[str, str]) -> list[str]:
    """Returns each ``NAME=VALUE`` that the spool chose for the job in which this process runs."""
    if not any(name.startswith("SPOOL_") and name != "SPOOL_DIR" for name in environment):
        return []
    from spooler.model import gpu_memory, mpi, threads  # a submit from a prompt does not pay for them

    return " ".join(environment.get(each.MARK, "") for each in (gpu_memory, mpi, threads)).split()


def with_absolute_paths(options: Options) -> Options:
    """Returns the options with ``cwd`` and ``python`` resolved from the current directory. It refuses ``files``."""
    if options.files:
        raise SpoolError(
            "the option files is for folders that are copied into the inbox; a submitted job reads its files in place"
        )
    try:
        here = os.getcwd()
    except FileNotFoundError:
        raise SpoolError("the current directory has been deleted") from None
    cwd = os.path.normpath(os.path.join(here, os.path.expanduser(options.cwd or ".")))
    return options._replace(cwd=cwd, python=options.python and as_submitted(options.python))


def name_of(options: Options) -> str:
    """Returns the default name for a job that runs a command. For ``python -u train.py`` it is train.py."""
    command = options.command or ()
    words = [os.path.basename(word.rstrip("/")) for word in (command.split() if isinstance(command, str) else command)]
    scripts = [word for word in words if word.endswith(_SCRIPT_SUFFIXES) and " " not in word]
    return (scripts[0] if scripts and re.fullmatch(_RUNNERS, words[0]) else words[0].strip() or "job")[:200]


def new_ticket() -> str:
    return f"{TICKET_PREFIX}{os.urandom(8).hex()}"


@contextlib.contextmanager
def new_drop(layout: Layout, ticket: str = "") -> Iterator[JobFolder]:
    """Makes a hidden folder in the inbox, to fill and pass to ``commit_drop``. An exception removes it again."""
    folder = JobFolder(f"{inbox_for_drop(layout).inbox}/.{ticket or new_ticket()}")
    try:
        os.mkdir(folder.where)
        yield folder
    except BaseException as error:
        with contextlib.suppress(OSError):
            for entry in folder.path.iterdir():
                entry.unlink()
            folder.path.rmdir()
        if isinstance(error, OSError):
            raise SpoolError(f"cannot write to the inbox, so nothing was submitted: {explain(error)}") from None
        raise


def commit_drop(
    layout: Layout,
    folder: JobFolder,
    options: Options,
    environment: dict[str, str],
    python: str | None = None,
    script: tuple[str, ...] = (),
    pool: tuple[str, int] | None = None,
    is_one_of_many: bool = False,
    words: Sequence[str] = (),
    original: str = "",
    interactive: str = "",
    sbatch: tuple[object, ...] | None = None,
) -> str:
    """Adds the options and the environment to a drop, syncs it, renames it into view, and returns its ticket.

    With ``is_one_of_many``, the files that are the same from drop to drop are linked from the inbox's store.
    ``words`` are the command that the job runs, to look through for calls of conda and modules.
    """
    if options.each:
        durable.create(folder.each, read_list(options.each), synced=False)
        options = options._replace(each=folder.each.name)
    root = checkout_of(options.cwd, original)
    if outer := OuterCopy.of_this_process():
        options = outer.real_options(options, may_have_snapshot=bool(options.command or script) and not options.dask)
        environment = {name: outer.real(text) for name, text in environment.items()}
        script, words = tuple(map(outer.real, script)), list(map(outer.real, words))
        root, original, python = root and outer.real(root), outer.real(original), python and outer.real(python)
    options, python = _prepare_for_backend(options, python)
    if options.notify and script:  # its header may hold the URLs
        (copy := folder.path / script[0]).chmod(copy.stat().st_mode & 0o700)
    if options.notify and not options.notify_on:  # so that an older daemon, which would send nothing, rejects the job
        options = options._replace(notify_on=("end",))
    given = options._replace(env={}, notify=(), begin=options.begin and _fixed_moment(options.begin)).spelled()
    unfit = {key: value for key, value in given.items() if not _fits_toml(json.dumps(value, ensure_ascii=False))}
    manifest = tomli_w.dumps({key: value for key, value in given.items() if key not in unfit})
    durable.create(folder.at(JobFolder.manifest), manifest.encode(), synced=False)
    private = Environment.of(environment, options.env, options.notify)
    interpreter, pattern = python or _python_on_path(), cwd_pattern(options.cwd)
    sent = Submission(
        *(private.digest, _umask(), interpreter, parse_options(unfit), script, pool, pattern),
        original=original,
        ulimits=Ulimits.soft(),
        interactive=interactive,
        sbatch=sbatch,
    )
    if script or any(sign in word for word in words for sign in _SIGNS_OF_TOOLS):
        calls, notes = shell_calls(words, options, {**environment, **options.env})
        sent = sent._replace(shell_calls=calls, notes=notes)
    if options.snapshot:
        from spooler.client.drops import snapshot_job  # a plain submit does not pay for it

        arguments = script[1:] if script else words
        job = snapshot_job.Job(
            options, arguments, original, environment | dict(options.env), options.python or interpreter
        )
        sent = snapshot_job.add_snapshot(sent, job, root, folder, layout.root)
    elif root:
        sent = sent._replace(checkout=root, git=git.state_of(root))
    if is_one_of_many:
        from spooler.model.shared_files import SharedFile  # spoolctl does not pay for it

        SharedFile(private.data, private.digest).put(folder.at(JobFolder.environment), 0o400)
        SharedFile.of(sent.encode()).put(folder.at(JobFolder.submission), 0o444)
    else:
        durable.create(folder.environment, private.data, 0o400, synced=False)
        durable.create(folder.submission, sent.encode(), 0o444, synced=False)
    # A file with more than one link is from the store, and is synced already.
    durable.sync_all([entry.path for entry in os.scandir(folder.where) if entry.stat().st_nlink == 1])
    durable.sync(folder.where)
    inbox, _, ticket = folder.where.rpartition("/.")
    durable.rename(folder.where, f"{inbox}/{ticket}")
    try:
        durable.sync(inbox)
    except OSError:
        if _hide_again(Path(inbox, ticket), folder.path):
            raise
    return ticket


def take_back(layout: Layout, ticket: str) -> bool:
    """Deletes a drop that is still in the inbox, and returns whether it was. It needs no daemon."""
    import shutil  # a submit does not pay for it

    inbox = own_boxes(layout).inbox
    if is_hidden := _hide_again(inbox / ticket, inbox / f".{ticket}"):
        durable.sync(inbox)
        shutil.rmtree(inbox / f".{ticket}", ignore_errors=True)
    return is_hidden


def _hide_again(drop: Path, hidden: Path) -> bool:
    """Renames a drop back to its hidden name.

    Returns False if the daemon has already taken the drop, and so is responsible for it.
    """
    try:
        durable.rename(drop, hidden)
    except FileNotFoundError:
        return False
    except OSError as error:
        raise SpoolError(f"{drop.name} is not safe on the disk, but may still run: {error.strerror}") from None
    return True


def shell_calls(
    words: Sequence[str], options: Options, env: Mapping[str, str]
) -> tuple[tuple[tuple[object, ...], ...], tuple[str, ...]]:
    """Returns the job's calls of conda and modules, and a note on each that is going to fail."""
    from spooler.model.shell_tools import ShellCommand, calls_in, notes_on  # a plain submit does not pay for it

    shell = ShellCommand.of(words)
    script = words[shell.operand] if shell and not shell.is_line and words[shell.operand].startswith("/") else None
    calls = calls_in(words, options.cwd, script)
    must_exist = not (options.after or options.after_any)
    return calls, tuple(notes_on(calls, env, bool(options.dask), must_exist))


def cwd_pattern(cwd: str | None) -> str:
    if not cwd or "{" not in cwd:
        return ""
    from spooler.model.directory import pattern_in  # a plain submit does not pay for it

    return pattern_in(cwd, os.path.isdir, os.getcwd())


def _fixed_moment(moment: str) -> str:
    from spooler.model.moment import fixed  # a plain submit does not pay for it

    return fixed(moment)


def _fits_toml(text: str) -> bool:
    return len(text) <= _LONG and is_unicode(text)


def _prepare_for_backend(options: Options, python: str | None) -> tuple[Options, str | None]:
    """Adapts the options of a job that runs on a Dask cluster, and returns them with an interpreter for its relay.

    The path of a scheduler file is made absolute. Only the relay runs on this machine, and it needs ``distributed``,
    so unless ``python`` names one, this interpreter is chosen if it has that package. Other jobs are left alone.
    """
    if not options.dask:
        return options, python
    from importlib.util import find_spec  # other submits do not pay for the import

    if is_scheduler_file(options.dask):
        options = options._replace(dask=os.path.abspath(os.path.expanduser(options.dask)))
    return options, python or (sys.executable if find_spec("distributed") else None)


def _python_on_path() -> str:
    on_path = (os.path.join(folder, name) for name in ("python", "python3") for folder in os.get_exec_path())
    return next((path for path in on_path if can_run(path)), sys.executable)


def read_list(name: str) -> bytes:
    """Reads and checks the list for ``each``. It is read only once, since it may be a pipe."""
    try:
        with open(0 if name == "-" else os.path.expanduser(name), "rb", closefd=name != "-") as file:
            data = file.read(MAX_LIST + 1)
    except OSError as error:
        raise SpoolError(f"each: cannot read {name}: {error.strerror}") from None
    lines_in(data, "stdin" if name == "-" else name)
    return data


def _umask() -> int:
    """Reads the umask from /proc. ``os.umask`` would change it for a moment, for the program's other threads too."""
    with open("/proc/self/status", "rb") as file:
        return int(file.read().partition(b"\nUmask:")[2].split()[0], 8)
