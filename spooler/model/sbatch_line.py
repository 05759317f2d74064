"""Splits an ``#SBATCH`` line, or sbatch's command line, into words and flags, as sbatch does."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from spooler.model.errors import SpoolError, nearest, quote

READ = frozenset(
    """array begin chdir cpus-per-gpu cpus-per-task dependency error export gpus gpus-per-node gpus-per-socket
    gpus-per-task gres job-name mem mem-per-cpu mem-per-gpu mincpus nodelist nodes ntasks ntasks-per-gpu ntasks-per-node
    open-mode output signal time""".split()  # noqa: SIM905
)
"""The sbatch options whose values matter here."""
_TEXTS = frozenset({"account", "comment", "input", "mail-type", "mail-user", "partition", "wckey"})
"""Their values matter too, but a header that leaves one out, or does not quote its spaces, is not refused."""
SWITCHES = frozenset(
    """contiguous help hold ignore-pbs no-requeue overcommit oversubscribe parsable quiet reboot requeue spread-job
    stepmgr test-only usage use-min-nodes verbose version wait""".split()  # noqa: SIM905
)
_OPTIONAL_VALUE = frozenset(
    {"exclusive", "get-user-env", "nice", "no-kill", "oom-kill-step", "propagate", "resv-ports"}
)
_RIVALS = ({"mem", "mem-per-cpu", "mem-per-gpu"}, {"cpus-per-task", "cpus-per-gpu"})
KNOWN = (
    READ
    | SWITCHES
    | _OPTIONAL_VALUE
    | frozenset(
        """account acctg-freq batch bb bbf cluster-constraint clusters comment constraint container contiguous
    core-spec cores-per-socket cpu-freq deadline delay-boot distribution exclude exclusive export-file extra-node-info
    get-user-env gid gpu-bind gpu-freq gres-flags hint hold ignore-pbs input kill-on-invalid-dep licenses mail-type
    mail-user mcs-label mem-bind network nice no-kill no-requeue nodefile ntasks-per-core ntasks-per-socket overcommit
    oversubscribe parsable partition power prefer priority profile propagate qos quiet reboot requeue reservation
    sockets-per-node spread-job switches test-only thread-spec threads-per-core time-min tmp uid use-min-nodes verbose
    wait wait-all-nodes wckey wrap container-id extra segment tres-bind tres-per-task""".split()  # noqa: SIM905
    )
)

_SHORT = {
    "A": "account", "a": "array", "B": "extra-node-info", "b": "begin", "C": "constraint", "c": "cpus-per-task",
    "D": "chdir", "d": "dependency", "e": "error", "F": "nodefile", "G": "gpus", "H": "hold", "i": "input",
    "J": "job-name", "k": "no-kill", "L": "licenses", "M": "clusters", "m": "distribution", "N": "nodes", "n": "ntasks",
    "O": "overcommit", "o": "output", "p": "partition", "Q": "quiet", "q": "qos", "S": "core-spec",
    "s": "oversubscribe", "t": "time", "v": "verbose", "W": "wait", "w": "nodelist", "x": "exclude",
    "h": "help", "V": "version",
}  # fmt: skip
# Earlier releases of Slurm took these, and scripts are handed down.
_OLDER = {"workdir": "chdir", "cpus": "cpus-per-task", "tasks": "ntasks", "tasks-per-node": "ntasks-per-node"}
_PIECE = re.compile(r"""\s+|\\(.?)|"([^"\\]*(?:\\.[^"\\]*)*)"|'([^'\\]*(?:\\.[^'\\]*)*)'|([^\s\\"'#]+)""")


class Grammar(NamedTuple):
    """The flags that one of Slurm's commands takes."""

    known: frozenset[str]
    switches: frozenset[str]
    optional: frozenset[str]
    """Those whose value, if they have one, must be in the same word."""
    short: Mapping[str, str]


SBATCH = Grammar(KNOWN, SWITCHES, _OPTIONAL_VALUE, _SHORT)


def is_prose(line: str) -> bool:
    """Tells whether the text after ``#SBATCH`` is a plain comment, as in "#SBATCH settings follow"."""
    return bool(re.match(r"(?i)\s*(?!(het|pack)job)\w", line))


def words_in(line: str) -> list[str]:
    """Splits a line into words.

    Unlike in a shell, a comment may start within a word, and a backslash works in either kind of quotes.
    """
    words: list[list[str]] = [[]]
    position = 0
    while piece := _PIECE.match(line, position):
        position = piece.end()
        if piece.lastindex:
            words[-1].append(re.sub(r"\\(.)", r"\1", piece[piece.lastindex]))
        else:
            words.append([])
    if line[position : position + 1] in ("'", '"'):
        raise SpoolError(f"a {line[position]} is not closed")
    return ["".join(pieces) for pieces in words if pieces]


def flags_in(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yields the long name and the value of each flag."""
    rest, name = list(reversed(words)), ""
    while rest:
        word = rest.pop()
        if word.lower() in ("hetjob", "packjob", ":"):
            raise SpoolError("a heterogeneous job needs several allocations; submit each part as a script of its own")
        if not word.startswith("-"):
            if name in READ:
                raise SpoolError(f"{quote(word)} is not an option; put a value that holds spaces in quotes")
            if not name:
                raise SpoolError(f"{quote(word)} is not an option; write them as in #SBATCH --mem=8G")
            continue  # more of a value that nothing reads
        name, equals, value = word.lstrip("-").partition("=")
        if word.startswith("--") or name in READ:
            name = _full_name(name.lower().replace("_", "-"))
        else:
            name, equals, value = _SHORT.get(word[1:2], word[1:2]), "", word[2:].removeprefix("=")
        if name in READ and not value:
            if rest and not rest[-1].startswith("-" if equals else "--"):
                value = rest.pop()
            elif not equals:
                raise SpoolError(f"--{name} needs a value")
        while name in _TEXTS and rest and not rest[-1].startswith("-"):
            value = f"{value} {rest.pop()}".lstrip()
        if name:
            yield standard(name, value)


def standard(name: str, value: str) -> tuple[str, str]:
    """Makes one flag of ``--requeue`` and ``--no-requeue``, so that the later of them wins."""
    return ("requeue", "no") if name == "no-requeue" else (name, value)


def merged(*layers: Mapping[str, str]) -> dict[str, str]:
    """Puts each set of flags on top of those before it. A flag also replaces its rivals, as ``--mem-per-cpu`` does."""
    flags: dict[str, str] = {}
    for layer in layers:
        replaced = {name for rivals in _RIVALS if rivals & layer.keys() for name in rivals}
        flags = {name: value for name, value in flags.items() if name not in replaced} | dict(layer)
    return flags


def split_command_line(words: Sequence[str], grammar: Grammar = SBATCH) -> tuple[dict[str, str], list[str]]:
    """Returns the flags of a command line, and the script or the command with its arguments."""
    rest, flags = list(reversed(words)), list[tuple[str, str]]()
    while rest and rest[-1].startswith("-") and rest[-1] != "-" and (word := rest.pop()) != "--":
        if word.startswith("--"):
            typed, equals, value = word[2:].partition("=")
            name = _full_name(typed, grammar.known)
        else:
            name, equals, value = grammar.short.get(word[1], word[1]), "=" * bool(word[2:]), word[2:]
            if name in grammar.switches and value:  # as in -WQ
                rest.append(f"-{value}")
                equals = value = ""
        if name not in grammar.known:
            raise SpoolError(unknown_flag(name, grammar.known))
        if name in grammar.switches and equals:
            raise SpoolError(f"option '--{name}' doesn't allow an argument")
        if not (equals or name in grammar.switches or name in grammar.optional):
            if not rest:
                raise SpoolError(f"option '--{name}' requires an argument")
            value = rest.pop()
        flags.append(standard(name, value))
    if rest[-1:] == [":"]:
        raise SpoolError("a heterogeneous job needs several allocations; submit each part by itself")
    return dict(flags), rest[::-1]


def unknown_flag(name: str, known: frozenset[str] = KNOWN) -> str:
    meant = len(name) > 1 and nearest(name, known)
    return f"unrecognized option '{'--' if len(name) > 1 else '-'}{name[:80]}'" + (
        f" (is it --{meant}?)" if meant else ""
    )


def _full_name(name: str, names: frozenset[str] = KNOWN) -> str:
    """Expands an abbreviated or outdated option name. sbatch takes any start of a name that is unambiguous."""
    if name in names or name in _OLDER:
        return _OLDER.get(name, name)
    longer = sorted(known for known in names if known.startswith(name))
    return longer[0] if longer and longer[-1].startswith(longer[0]) else name
