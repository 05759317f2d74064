"""Making a drop as anyone might: a folder, written under a hidden name, synced, and renamed into the inbox."""

import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import tomli_w

from spooler.client.boxes import inbox_for_drop
from spooler.model import durable, threads
from spooler.model.errors import SpoolError, explain
from spooler.model.layout import JobFolder, Layout
from spooler.model.options import Options, parse_options
from spooler.model.script import read_script
from spooler.model.submission import Submission
from spooler.model.target import TICKET_PREFIX
from spooler.model.text import is_unicode

_SUBMITTERS_OWN = re.compile(
    r"SPOOL_.*|JPY_.*|LISTEN_(FDS|PID|FDNAMES)|NOTIFY_SOCKET|WATCHDOG_(PID|USEC)|_|PWD|OLDPWD|TMUX(_PANE)?|STY|(SSH|GPG)_TTY"
)
_RUNNERS = re.compile(r"python[\d.]*|(ba|z|da)?sh|Rscript|julia|perl|node|torchrun|mpirun|uv|env|nice|time")
_LONG = 8000  # keeps job.toml within its size
_SCRIPT_SUFFIXES = (".py", ".sh", ".R", ".jl", ".pl", ".js")


def drop_command(layout: Layout, options: Options) -> str:
    """Returns the ticket, once the drop is safe on the disk."""
    assert options.command
    options = replace(options, name=options.name or _name_of(options.command))
    return _drop(layout, _from_here(options), _inherited(os.environ), script=())


def drop_script(layout: Layout, options: Options, script: Path, arguments: Sequence[str]) -> str:
    """The job runs a copy, so that editing the script does not change jobs that wait."""
    if script.name in (JobFolder(Path()).manifest.name, JobFolder(Path()).submission.name):
        raise SpoolError(f"a script cannot be called {script.name}")
    header = read_script(script, options)
    environment = _inherited(os.environ)
    if not header.interpreter or "python" in header.interpreter[0]:  # the copy must still find the modules beside it
        paths = [str(script.resolve().parent), environment.get("PYTHONPATH", "")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return _drop(layout, _from_here(header.options), environment, script=(str(script), *arguments))


def _inherited(environment: Mapping[str, str]) -> dict[str, str]:
    kept = threads.without_counts(environment)
    kept = {name: value for name, value in kept.items() if name and not _SUBMITTERS_OWN.fullmatch(name)}
    if kept.get("LC_CTYPE") == "C.UTF-8" and b"LC_CTYPE=" not in Path("/proc/self/environ").read_bytes():
        del kept["LC_CTYPE"]  # Python put it there, on finding no locale
    if re.search("inline|ipympl|nbagg", kept.get("MPLBACKEND", ""), re.IGNORECASE):  # it needs the notebook
        del kept["MPLBACKEND"]
    return kept


def _from_here(options: Options) -> Options:
    if options.files:
        raise SpoolError(
            "files is for folders that are copied into the inbox; a submitted job reads its files in place"
        )
    try:
        here = os.getcwd()
    except FileNotFoundError:
        raise SpoolError("the current directory has been deleted") from None
    cwd = os.path.normpath(os.path.join(here, os.path.expanduser(options.cwd or ".")))
    python = options.python and os.path.expanduser(options.python)
    if python and ("/" in python or os.path.exists(python)):
        python = os.path.abspath(python)
    return replace(options, cwd=cwd, python=python)


def _name_of(command: tuple[str, ...] | str) -> str:
    """``python -u train.py`` is train.py."""
    words = [os.path.basename(word.rstrip("/")) for word in (command.split() if isinstance(command, str) else command)]
    scripts = [word for word in words if word.endswith(_SCRIPT_SUFFIXES) and " " not in word]
    return (scripts[0] if scripts and _RUNNERS.fullmatch(words[0]) else words[0].strip() or "job")[:200]


def _drop(layout: Layout, options: Options, environment: dict[str, str], script: tuple[str, ...]) -> str:
    given = options.spelled()
    texts = {key: "".join(map(str, _listed(value))) for key, value in given.items()}
    private = {
        key: given[key] for key, text in texts.items() if key == "env" or len(text) > _LONG or not is_unicode(text)
    }
    umask = os.umask(0o077)
    os.umask(umask)
    submission = Submission(
        environment,
        umask,
        interpreter=shutil.which("python") or shutil.which("python3") or sys.executable,
        options=parse_options(private),
        script=(os.path.basename(script[0]), *script[1:]) if script else (),
    )
    inbox, ticket = inbox_for_drop(layout).inbox, f"{TICKET_PREFIX}{os.urandom(8).hex()}"
    folder = JobFolder(inbox / f".{ticket}")
    try:
        folder.path.mkdir()
        manifest = tomli_w.dumps({key: value for key, value in given.items() if key not in private})
        durable.create(folder.manifest, manifest.encode())
        durable.create(folder.submission, submission.encode(), 0o600)
        if script:
            mode = os.stat(script[0]).st_mode & 0o777 | 0o600
            durable.create(folder.path / submission.script[0], Path(script[0]).read_bytes(), mode)
        durable.sync(folder.path)
        durable.rename(folder.path, inbox / ticket)
    except OSError as error:
        shutil.rmtree(folder.path, ignore_errors=True)
        raise SpoolError(f"cannot write to the inbox, so nothing was submitted: {explain(error)}") from None
    durable.sync(inbox)
    return ticket


def _listed(value: object) -> tuple[object, ...]:
    return value if isinstance(value, tuple) else (value,)
