"""Jobs that leave a mark outside the spool each time they run, and return what can be told from a torn value."""

import os
import shlex
from collections import Counter, defaultdict

from harness import text_of

SIZE = 20_000


def is_whole(value, name):
    if type(value) is list:  # a chunk's
        return all(is_whole(each, name) for each in value)
    return isinstance(value, RuntimeError) or (type(value) is tuple and value == (name, bytes(len(value[1])), "end"))


class Witness:
    """A job is known by its name, so no two may share one."""

    def __init__(self, path):
        self.path = path
        self.calls_path = path.with_name("witness-of-calls")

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

    def call(self, name, then):
        """A function for a sweep with automatic chunks. A value has as many bytes as its call's number."""
        path, calls_path, made = str(self.path), str(self.calls_path), []

        def marked(number):
            run = f"{name} {os.environ['SPOOL_TASK_ID']} {os.environ['SPOOL_ATTEMPT']}"
            for mark, where in [(run, path)] * (not made) + [(f"{run} {number}", calls_path)]:
                with open(where, "a") as file:
                    file.write(f"{mark}\n")
            made.append(number)
            then(number, len(made))
            return name, bytes(number), "end"

        return marked

    def calls(self, name):
        """The calls that each (task, attempt) of a sweep has begun, in order."""
        found = defaultdict(list)
        for job, task, attempt, number in map(str.split, text_of(self.calls_path).splitlines()):
            if job == name:
                found[int(task), int(attempt)].append(int(number))
        return found

    def runs(self):
        """How often each (name, task, attempt) has run."""
        lines = map(str.split, text_of(self.path).splitlines())
        return Counter((name, None if task == "-" else int(task), int(attempt)) for name, task, attempt in lines)

    def count(self):
        return text_of(self.path).count("\n")

    def has_run(self, name, attempt=1):
        return (name, None, attempt) in self.runs()
