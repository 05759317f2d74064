"""The ``spoolctl`` command. ``main`` is its entry point."""

import gc


def main() -> int:
    """Runs the command in ``sys.argv`` and returns its exit code."""
    gc.disable()  # imports are most of a short command, and leave no garbage; a long command turns it on again
    from spooler.cli.command_line import run

    return run()
