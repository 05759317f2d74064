"""Writes the drop for a script that comes on standard input."""

import os
import re
import sys
from collections.abc import Sequence

from spooler.client.drops.write import commit_drop, new_drop, own_environment, with_absolute_paths
from spooler.model import durable
from spooler.model.errors import SpoolError
from spooler.model.layout import Layout
from spooler.model.options import Options
from spooler.model.script import MAX_HEADER, MAX_TEXT, read_script
from spooler.model.text import decode

NAME = "stdin"
_PYTHON_CODE = r"(?:[ \t]*(?:#.*)?\n)*(?:import \w|from [\w.]+ import |def \w+\(|print\(|\"\"\")"


def check_stdin_is_free(options: Options) -> None:
    if options.each in ("-", "/dev/stdin", "/dev/fd/0"):
        raise SpoolError("the script and the list for --each cannot both come from stdin; put one of them in a file")


def drop_stdin(layout: Layout, options: Options, data: bytes, arguments: Sequence[str]) -> str:
    """Writes the drop for the script that ``read_stdin`` gave, and returns its ticket."""
    with new_drop(layout) as folder:
        durable.create(folder.path / NAME, data, 0o666, synced=False)
        script = read_script(folder.path / NAME, options)
        options, environment = with_absolute_paths(script.options), own_environment()
        if script.is_python:  # as under "python -", it finds the modules in the directory where it runs
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [options.cwd, environment.get("PYTHONPATH")]))
        return commit_drop(layout, folder, options, environment, script=(NAME, *arguments))


def read_stdin() -> bytes:
    """Reads a script to the end of standard input, and raises if that cannot be one."""
    data = sys.stdin.buffer.read(MAX_TEXT + 1)
    if len(data) > MAX_TEXT:
        raise SpoolError(f"the script on stdin is larger than {MAX_TEXT >> 20}M; save it in a file, and submit that")
    text = decode(data[:MAX_HEADER]).lstrip()
    if not text:
        raise SpoolError("stdin is empty, so there is nothing to run; write spoolctl submit - < job.sh")
    if not text.startswith("#!") and re.match(_PYTHON_CODE, text):
        raise SpoolError(
            "the script on stdin looks like Python, but bash would run it; start it with #!/usr/bin/env python3"
        )
    return data
