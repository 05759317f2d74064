"""The ``spoolctl`` command. ``main`` is its entry point."""

import gc
import os
import signal
import sys

from spooler.cli.terminal import warn
from spooler.model.errors import SpoolError, explain
from spooler.model.flags import takes_next_word
from spooler.model.layout import hidden_spool


def main() -> int:
    """Runs the command in ``sys.argv`` and returns its exit code. An error is printed as one line."""
    if sys.getfilesystemencoding() != "utf-8":  # names in a spool are UTF-8, whatever the locale of the moment
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by the shell
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115
    if any(word.lower().startswith("--notify") for word in sys.argv):
        from spooler.cli.hidden_arguments import hide_urls

        hide_urls()
    try:
        spool, words = _take_spool(sys.argv[1:])
        if hidden := hidden_spool(spool):
            warn(f"the shared spool hides your personal one; reach that with --spool {hidden}, or move it away")
        if words[:1] == ["submit"]:  # people call it in loops, and loading typer takes longer than all the rest
            gc.disable()
            from spooler.client import git

            git.ask_early()
            from spooler.cli.submit import submit

            try:
                code = submit(spool, words[1:])
            finally:
                git.drop_early_question()
            sys.stdout.flush()
            os._exit(code)  # all is on the disk, and Python's teardown would add a tenth
        else:
            from spooler.cli.commands import run

            code = run(spool, words)
        sys.stdout.flush()
        return code
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + signal.SIGPIPE
    except (SpoolError, OSError) as error:
        warn(explain(error))
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _take_spool(words: list[str]) -> tuple[str | None, list[str]]:
    """Takes ``--spool DIR`` out of the arguments, and returns its value and the other words.

    It may stand before the command or among its options. The command line that a job is to run is left alone.
    """
    spool, kept = None, []
    while words and words[0] != "--":
        word = words.pop(0)
        flag, equals, value = word.partition("=")
        if flag == "--spool":
            spool = value if equals or not words else words.pop(0)
            if not spool:
                raise SpoolError("--spool needs a value: --spool DIR")
            continue
        kept.append(word)
        if kept[0] == "exec" and len(kept) > 2:
            break
        if kept[0] in ("submit", "run") and len(kept) > 1:
            if word == "-" or not word.startswith("-"):
                break
            if takes_next_word(word) and words and not words[0].startswith("--"):
                kept.append(words.pop(0))
    return spool, kept + words
