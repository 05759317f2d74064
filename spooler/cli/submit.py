"""``spoolctl submit``. It reads its flags with the parser of script headers, and loads no typer."""

import sys
from dataclasses import replace
from pathlib import Path

from spooler.cli.terminal import warn
from spooler.client.boxes import own_boxes
from spooler.client.drop import drop_command, drop_script
from spooler.client.queue import Queue
from spooler.model.errors import SpoolError, explain
from spooler.model.flags import parse_flags
from spooler.model.layout import Layout, find_spool
from spooler.model.options import OPTIONS, parse_options
from spooler.model.script import is_script
from spooler.model.states import State

_USAGE = """\
Usage: spoolctl submit [OPTIONS] -- COMMAND [ARGUMENT]...
       spoolctl submit [OPTIONS] SCRIPT [ARGUMENT]...

  Queue a job, and print its id once it is safe on the disk. It runs in this
  directory, with this environment. A SCRIPT is copied, and its #SPOOL and
  #SBATCH lines are read.

Options:"""


def submit(spool: str | None, words: list[str]) -> int:
    if words[:1] in (["--help"], ["-h"]):
        rows = (
            f"  {f'--{key} {option.metavar}':<18} {option.help}" for key, option in OPTIONS.items() if key != "files"
        )
        print(_USAGE, *(row.replace("_", "-") for row in rows), sep="\n")
        return 0
    layout = find_spool(spool)
    ticket = _drop(layout, words)
    try:
        status = Queue(layout, warn).hand_in(ticket)
        cause = status.reason
    except (SpoolError, OSError) as error:
        status, cause = None, explain(error)
    if not status or not status.id:
        warn(f"the job is safe in the inbox, but not accepted yet: {cause}")
        print(ticket)
        return 0
    if status.state is State.REJECTED:
        raise SpoolError(f"job {status.id} is rejected: {status.reason}")
    for note in status.notes:
        warn(note)
    if sys.stderr.isatty():
        warn(f"job {status.id} asks for {status.request}")
    print(status.id)
    return 0


def _drop(layout: Layout, words: list[str]) -> str:
    options, rest = parse_flags(words)
    command = rest[1:] if rest[:1] == ["--"] else rest
    if bool(command) == bool(options.command):
        problem = "give --command or a command after --, not both" if command else "nothing to run"
        raise SpoolError(f"{problem}; write spoolctl submit [OPTIONS] -- COMMAND")
    if command and rest[0] != "--":
        first = Path(command[0])
        if first.is_file() and is_script(first):
            return drop_script(layout, options, first, command[1:])
        if (first.is_dir() and "/" in command[0]) or first.suffix == ".toml":
            raise SpoolError(f"{first} is not a script; to run a bundle, copy it into {own_boxes(layout).inbox}")
        if first.suffix in (".sh", ".py") and not first.exists():
            raise SpoolError(f"{first}: no such script; for a command on PATH, put -- before it")
    return drop_command(
        layout, replace(options, command=options.command or parse_options({"command": command}).command)
    )
