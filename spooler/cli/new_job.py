"""Works out the job that a ``submit`` line describes, from its flags, its script's header and the user's defaults."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from spooler.client.boxes import own_boxes
from spooler.client.defaults import completed, defaults_for
from spooler.client.drops.write import drop_command, drop_script
from spooler.client.preflight import warnings_for
from spooler.client.spool_client import SpoolClient
from spooler.model.errors import SpoolError
from spooler.model.layout import Layout
from spooler.model.options import Options, parse_options

if TYPE_CHECKING:
    from spooler.client.preflight.script import CopiedScript

_LIMITS = ("--cpus", "--mem", "--gpus", "--gpu-mem", "--time", "--after", "--retries", "--requeue", "--array")
_NOTIFICATIONS = ("--notify", "--notify-on", "--on-end")
_SWITCHES = ("--wait", "--dry-run")


class NewJob:
    """A command or a script that is ready to be submitted. Nothing has been written for it yet.

    It is no NamedTuple, since that compiles a quoted annotation, and a process's first ``compile`` is slow.
    """

    def __init__(
        self, flags: Options, defaults: Options, script: "CopiedScript | None" = None, stdin: bytes = b""
    ) -> None:
        self.flags = flags
        """What the command line says, with the command."""
        self.defaults = defaults
        """Those of the user's defaults that it gets."""
        self.script = script
        """Its header has the options of the header and the flags, without the defaults."""
        self.stdin = stdin
        """The script's text, if that came on stdin."""

    @property
    def options(self) -> Options:
        """What the drop is written with. The script's header adds the rest."""
        return completed(self.flags, self.defaults)

    def warnings(self, spool: str | None) -> list[str]:
        return warnings_for(self.flags, self.script, spool, self.defaults)

    def drop(self, layout: Layout) -> str:
        """Writes the drop, and returns its ticket."""
        if not self.script:
            return drop_command(layout, self.options)
        if self.script.path:
            return drop_script(layout, self.options, Path(self.script.path), self.script.arguments)
        from spooler.client.drops.stdin import drop_stdin

        return drop_stdin(layout, self.options, self.stdin, self.script.arguments)


def read_job(client: SpoolClient, flags: Options, rest: list[str]) -> NewJob:
    """Returns the job for these flags and the words after them."""
    command = rest[1:] if rest[:1] == ["--"] else rest
    if bool(command) == bool(flags.command):
        if command:
            raise SpoolError(
                "give --command or a command after --, not both; write spoolctl submit [OPTIONS] -- COMMAND"
            )
        raise SpoolError("nothing to run; write spoolctl submit [OPTIONS] -- COMMAND, or - for a script on stdin")
    if command and rest[0] != "--":
        name, *arguments = command
        ours = _LIMITS + _NOTIFICATIONS + _SWITCHES
        if late := next((flag for word in arguments if (flag := word.partition("=")[0]) in ours), None):
            receiver = "the script" if name == "-" else Path(name)
            client.warn(f"{late} is passed to {receiver}; the job's options come before it, and -- ends them")
        if name == "-" or _is_script(client.layout, name):
            return _script_job(client, flags, None if name == "-" else name, arguments)
    flags = flags._replace(command=flags.command or parse_options({"command": command}).command)
    return NewJob(flags, defaults_for(flags, client))


def _script_job(client: SpoolClient, flags: Options, path: str | None, arguments: Sequence[str]) -> NewJob:
    """Returns the job for the script at ``path``, or else on stdin."""
    from spooler.client.drops import stdin
    from spooler.client.preflight.script import CopiedScript
    from spooler.model.script import parse_script, read_script

    if path:
        text, header = b"", read_script(Path(path), flags)
    else:
        stdin.check_stdin_is_free(flags)
        if sys.stdin.isatty():
            client.warn("reading the script from the terminal; end it with Ctrl-D")
        header = parse_script(text := stdin.read_stdin(), Path(stdin.NAME), flags)
        stdin.check_stdin_is_free(header.options)
    return NewJob(flags, defaults_for(header.options, client), CopiedScript(header, path, arguments), text)


def _is_script(layout: Layout, name: str) -> bool:
    """Tells whether the first word is a script or a program. It raises for what can be neither."""
    from spooler.model.script import is_script

    first = Path(name)
    if os.path.isfile(first) and is_script(first):
        return True
    import shlex
    import shutil

    is_named_like_a_file = first.suffix.lower() in (".toml", ".sh", ".py", ".sbatch", ".slurm")
    if is_named_like_a_file and " " in name and not os.path.exists(first):
        raise SpoolError(f"{name}: no such script; for a shell line, write --command {shlex.quote(name)}")
    if (os.path.isdir(first) and not shutil.which(name)) or first.suffix.lower() == ".toml":
        raise SpoolError(f"{first} is not a script; to run a bundle, copy it into {own_boxes(layout).inbox}")
    if is_named_like_a_file and not os.path.exists(first):
        raise SpoolError(f"{first}: no such script; for a command on PATH, put -- before it")
    return False
