"""The ``spoolctl`` command. ``main`` is its entry point."""

import gc

from spooler.cli.quick_pathlib import import_pathlib


def main() -> int:
    """Runs the command in ``sys.argv`` and returns its exit code."""
    gc.disable()  # imports are most of a short command, and leave no garbage; a long command turns it on again
    import_pathlib()
    from spooler.cli.command_line import run

    return run()
