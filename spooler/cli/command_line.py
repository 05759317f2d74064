"""Hands the command line of ``spoolctl`` to its command, and prints any error.

Loading typer takes several times as long as a whole ``submit`` or ``status``. People call those in loops, so they do
without it.
"""

import gc
import os
import sys
from typing import NoReturn

from spooler.cli.terminal import discard_stdout, warn
from spooler.model.errors import SpoolError, explain
from spooler.model.flags import takes_next_word
from spooler.model.layout import hidden_spool

_AS_BY_SIGINT, _AS_BY_SIGPIPE = 130, 141


def run() -> int:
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
        if words[:1] == ["submit"]:
            _exit_at_once(_submit(spool, words[1:]))
        if words[:1] == ["status"]:
            from spooler.cli import status

            if status.needs_no_parser(words[1:]):
                _exit_at_once(status.run(spool, words[1:]))
        from spooler.cli import commands

        gc.freeze()  # or its first pass would go through all that was imported
        gc.enable()
        code = commands.run(spool, words)
        sys.stdout.flush()
        return code
    except BrokenPipeError:
        discard_stdout()
        return _AS_BY_SIGPIPE
    except (SpoolError, OSError) as error:
        warn(explain(error))
        return 1
    except KeyboardInterrupt:
        return _AS_BY_SIGINT


def _submit(spool: str | None, words: list[str]) -> int:
    from spooler.client import git

    git.ask_early()
    from spooler.cli.submit import submit

    try:
        return submit(spool, words)
    finally:
        git.drop_early_question()


def _exit_at_once(code: int) -> NoReturn:
    """Ends the process without Python's teardown, which would add a tenth to its time."""
    sys.stdout.flush()
    os._exit(code)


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
