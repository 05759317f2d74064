"""Lets a job that runs in a snapshot submit jobs. Its copy is deleted when it ends, so they must not name that."""

import os
from typing import NamedTuple

from spooler.model.options import Options


class OuterCopy(NamedTuple):
    """The copy of a project in which the submitter runs."""

    root: str
    """The top folder of the real project."""
    copy: str

    @classmethod
    def of_this_process(cls) -> "OuterCopy | None":
        root, copy = os.environ.get("SPOOL_PROJECT"), os.environ.get("SPOOL_SNAPSHOT")
        return cls(root, copy) if root and copy and copy.endswith(root) and copy != root else None

    def real(self, text: str) -> str:
        """Returns the text with the real paths in place of the copy's."""
        from spooler.executor.paths import SNAPSHOT_STARTUP_FOLDER  # a plain submit does not pay for it

        return text.replace(f"{self.copy.removesuffix(self.root)}/", "/").replace(f"{SNAPSHOT_STARTUP_FOLDER}:", "")

    def real_options(self, options: Options, may_have_snapshot: bool) -> Options:
        """Returns the options with real paths. A job that is to run in the project gets a snapshot of this copy."""
        command, cwd = options.command, self.real(options.cwd or "")
        is_inside = f"{cwd}/".startswith(f"{self.root}/")
        return options._replace(
            command=self.real(command) if isinstance(command, str) else command and tuple(map(self.real, command)),
            cwd=cwd,
            env={name: self.real(text) for name, text in options.env.items()},
            python=options.python and self.real(options.python),
            output=options.output and self.real(options.output),
            error=options.error and self.real(options.error),
            snapshot=True if options.snapshot is None and is_inside and may_have_snapshot else options.snapshot,
        )
