"""Translates Slurm's file name patterns, with ``%j`` and the like, into paths with our placeholders."""

import os
import re
from typing import NamedTuple

from spooler.model.errors import SpoolError, quote
from spooler.model.layout import own_name

NO_TASK = 4294967294
_MOST_DIGITS = 10


class FileNames(NamedTuple):
    """What the patterns of one job depend on."""

    job_name: str
    is_array: bool
    is_from_sbatch: bool

    @property
    def default(self) -> str:
        """The pattern of the output file of a job that names none."""
        return ("slurm-%A_%a.out" if self.is_array else "slurm-%j.out") if self.is_from_sbatch else ""

    def translate(self, flag: str, pattern: str, notes: list[str]) -> str:
        if len(pattern) > 4096:  # each %x may grow to a whole name
            raise SpoolError(f"--{flag} {quote(pattern)} is longer than a path may be")
        if pattern.lower() == "none":
            return os.devnull
        if self.is_from_sbatch and "\\" in pattern:  # which turns Slurm's replacements off
            return pattern.replace("\\", "")
        if not self.is_from_sbatch and (after_dollar := re.search(r"\$%[AajJ]", pattern)):
            notes.append(f"#SBATCH --{flag}: {after_dollar[0]} is not filled in here; take out the $")
        return re.sub(r"%([0-9]*)(.)", self._replacement, pattern)

    def _replacement(self, match: re.Match[str]) -> str:
        width, letter = min(int(match[1][:9] or 0), _MOST_DIGITS), match[2]
        follows_dollar = self.is_from_sbatch and match.string[: match.start()].endswith("$")

        def number(name: str) -> str:
            return f"{{{name}:0{width}}}" if width or follows_dollar or name == "raw_id" else f"{{{name}}}"

        if letter in "jJ" and self.is_array:
            return number("raw_id") if self.is_from_sbatch else f"{number('id')}_{{task}}"
        if letter in "AjJ":
            return number("id")
        if letter == "a":
            return number("task") if self.is_array else str(NO_TASK * self.is_from_sbatch).zfill(width)
        if letter == "u":
            return own_name()
        texts = {"%": "%", "N": os.uname().nodename.partition(".")[0], "s": "batch", "x": self.job_name}
        return "0".zfill(width) if letter in "nt" else texts.get(letter, match[0])
