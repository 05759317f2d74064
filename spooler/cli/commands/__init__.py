"""Declares every command but ``submit`` to typer, and runs the one that the command line names."""

import typer

from spooler.cli.app import app
from spooler.cli.commands import actions, admin, inspection, interactive, usage, watching, workflow  # noqa: F401  (they add their commands)
from spooler.cli.terminal import warn


def run(spool: str | None, words: list[str]) -> int:
    """Runs a command through typer, and returns its exit code."""
    try:
        return int(app(words or ["--help"], prog_name="spoolctl", standalone_mode=False, obj=spool) or 0)
    except typer.TyperException as error:
        warn(f"{error.format_message().rstrip('.')}; see spoolctl --help")
        return error.exit_code
    except typer.Abort:
        raise KeyboardInterrupt from None
