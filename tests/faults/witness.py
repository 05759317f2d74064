"""Jobs that leave a mark outside the spool each time they run, and return what can be told from a torn value."""

import os
import shlex
from collections import Counter

from harness import text_of

SIZE = 20_000


def is_whole(value, name):
    return isinstance(value, RuntimeError) or (type(value) is tuple and value == (name, bytes(len(value[1])), "end"))


class Witness:
    """A job is known by its name, so no two may share one."""

    def __init__(self, path):
        self.path = path

    def command(self, name, then="true"):
        return f'echo "{name} ${{SPOOL_TASK_ID:--}} $SPOOL_ATTEMPT" >> {shlex.quote(str(self.path))}; {then}'

    def function(self, name, failures=0, size=SIZE, then=None):
        path = str(self.path)

        def marked(*_):
            attempt = os.environ["SPOOL_ATTEMPT"]
            with open(path, "a") as file:
                file.write(f"{name} {os.environ.get('SPOOL_TASK_ID', '-')} {attempt}\n")
            if then:
                then()
            if int(attempt) <= failures:
                raise RuntimeError("as planned")
            return name, bytes(size), "end"

        return marked

    def runs(self):
        """How often each (name, task, attempt) has run."""
        lines = map(str.split, text_of(self.path).splitlines())
        return Counter((name, None if task == "-" else int(task), int(attempt)) for name, task, attempt in lines)

    def count(self):
        return text_of(self.path).count("\n")

    def has_run(self, name, attempt=1):
        return (name, None, attempt) in self.runs()
