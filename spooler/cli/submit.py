"""Implements ``spoolctl submit``.

People call it in loops, so it does not load typer. It reads its flags with the parser of script headers.
"""

import os
import sys
from pathlib import Path

from spooler.cli.terminal import warn
from spooler.client.boxes import own_boxes
from spooler.client.drops.write import drop_command, drop_script
from spooler.client.spool_client import SpoolClient
from spooler.model.errors import SpoolError
from spooler.model.flags import parse_flags
from spooler.model.layout import Layout, find_spool
from spooler.model.options import OPTIONS, parse_options
from spooler.model.units import plural

FLAGS = {f"--{key.replace('_', '-')}": one for key, one in OPTIONS.items() if one.for_commands and one.is_for_submit}
_LIMITS = ("--cpus", "--mem", "--gpus", "--gpu-mem", "--time", "--after", "--retries", "--array")
_USAGE = """\
Usage: spoolctl submit [OPTIONS] -- COMMAND [ARGUMENT]...
       spoolctl submit [OPTIONS] SCRIPT [ARGUMENT]...

  Queue a job, and print its id once it is safe on the disk. It runs in this
  directory, with this environment. A SCRIPT is copied, and its #SPOOL and
  #SBATCH lines are read.

Options:"""
EXAMPLES = (
    "spoolctl submit --cpus 2 --mem 1G --time 2h -- python train.py",
    "spoolctl submit job.sh   # a copy, with the options in its header",
    "spoolctl submit --after 7 --command 'sort data.txt | uniq -c'",
    "spoolctl submit --param lr=0.1,0.01 -- python train.py --lr {lr}",
)


def submit(spool: str | None, words: list[str]) -> int:
    if words[:1] in (["--help"], ["-h"]):
        print(_help())
        return 0
    layout = find_spool(spool)
    status = SpoolClient(layout, warn).submitted(_drop(layout, words))
    if status.id and sys.stderr.isatty():
        tasks = f"has {plural(sum(status.tasks.values()), 'task')}, and each " if status.tasks else ""
        warn(f"job {status.id} {tasks}asks for {status.request}")
    print(status.id or status.drop)
    return 0


def _help() -> str:
    """Returns the text of ``submit --help``, laid out like that of the other commands."""
    import textwrap  # a submit does not pay for the import

    options = [
        textwrap.fill(one.help, 79, initial_indent=f"  {f'{flag} {one.metavar}':<18} ", subsequent_indent=" " * 21)
        for flag, one in FLAGS.items()
    ]
    return "\n".join([_USAGE, *options, "", "Examples:", *(f"  {example}" for example in EXAMPLES)])


def _drop(layout: Layout, words: list[str]) -> str:
    """Writes the drop for a command line, as a script or as a command, and returns its ticket."""
    options, rest = parse_flags(words)
    command = rest[1:] if rest[:1] == ["--"] else rest
    if options.cwd and not (options.after or options.after_any or os.path.isdir(os.path.expanduser(options.cwd))):
        warn(f"there is no folder {options.cwd}; the job will fail unless it is there by its start")
    if bool(command) == bool(options.command):
        problem = "give --command or a command after --, not both" if command else "nothing to run"
        raise SpoolError(f"{problem}; write spoolctl submit [OPTIONS] -- COMMAND")
    if command and rest[0] != "--":
        import shutil

        from spooler.model.script import is_script

        first = Path(command[0])
        if late := next((flag for word in command[1:] if (flag := word.partition("=")[0]) in _LIMITS), None):
            warn(f"{late} is passed to {first}; the job's options come before it, and -- ends them")
        if first.is_file() and is_script(first):
            return drop_script(layout, options, first, command[1:])
        if (first.is_dir() and not shutil.which(command[0])) or first.suffix.lower() == ".toml":
            raise SpoolError(f"{first} is not a script; to run a bundle, copy it into {own_boxes(layout).inbox}")
        if first.suffix.lower() in (".sh", ".py", ".sbatch", ".slurm") and not first.exists():
            raise SpoolError(f"{first}: no such script; for a command on PATH, put -- before it")
    return drop_command(
        layout, options._replace(command=options.command or parse_options({"command": command}).command)
    )
