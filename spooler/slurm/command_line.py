"""Parses the command line of the commands that look at jobs or act on them, as GNU getopt does for Slurm's own."""

import getopt
import os
from collections.abc import Sequence
from typing import NamedTuple

import spooler
from spooler.model.errors import SpoolError, quote

VERSION = f"slurm 22.05.8 (Spooler {spooler.__version__})"
"""The release of Slurm whose output the commands follow. Programs read it to choose the flags that they pass."""


class Flag(NamedTuple):
    """One flag. One with no help is accepted because it cannot change the answer on one machine."""

    name: str
    letter: str = ""
    value: str = ""
    """The word for its value in the help, or nothing for a switch."""
    help: str = ""
    aliases: tuple[str, ...] = ()
    variable: str = ""
    """The environment variable that gives its value if the command line does not."""


class Given(dict[str, str]):
    """The flags that were given, by name. Of a repeated flag it has the last value, and ``items_of`` has them all."""

    def __init__(self, pairs: Sequence[tuple[str, str]], words: list[str]) -> None:
        super().__init__(pairs)
        self.words = words
        self._pairs = pairs

    def items_of(self, name: str) -> list[str]:
        """Returns the items of a flag that takes a list with commas."""
        items = [item for flag, value in self._pairs if flag == name for item in value.split(",") if item]
        if name in self and not items:  # an unset shell variable must not widen a selection
            raise SpoolError(f"--{name} cannot be empty")
        return items


def parse(argv: list[str], usage: str, flags: Sequence[Flag], takes_words: bool = False) -> Given | None:
    """Returns None if it has printed the help or the version, which is then all that the command does."""
    is_h_free = all(flag.letter != "h" for flag in flags)
    flags = [*flags, Flag("help", "h" * is_h_free, aliases=("usage",)), Flag("version", "V")]
    names = {f"--{name}": flag for flag in flags for name in (flag.name, *flag.aliases)}
    letters = {f"-{flag.letter}": flag for flag in flags if flag.letter}
    try:
        pairs, words = getopt.gnu_getopt(
            argv,
            "".join(flag.letter + ":" * bool(flag.value) for flag in letters.values()),
            [name[2:] + "=" * bool(flag.value) for name, flag in names.items()],
        )
    except getopt.GetoptError as error:
        raise SpoolError(f"{error}; --help lists what Spooler's {usage.split()[0]} takes") from None
    typed = [((names | letters)[spelling].name, value) for spelling, value in pairs]
    preset = [(flag.name, os.environ[flag.variable]) for flag in flags if os.environ.get(flag.variable)]
    given = Given([*(pair for pair in preset if pair[0] not in dict(typed)), *typed], words)
    if "help" in given:
        print(f"Usage: {usage}\n", *(_help_line(flag) for flag in flags if flag.help), sep="\n")
    elif "version" in given:
        print(VERSION)
    elif words and not takes_words:
        raise SpoolError(f"{quote(words[0])} is not an option")
    else:
        return given
    return None


def _help_line(flag: Flag) -> str:
    spelling = f"{f'-{flag.letter},' if flag.letter else '':3} --{flag.name}" + (f"={flag.value}" if flag.value else "")
    return f"  {spelling:28}{flag.help}"
