"""``#SBATCH`` lines, read with Slurm's meanings and turned into our options."""

import re
from collections.abc import Iterator, Sequence

from spooler.model.errors import SpoolError, quote
from spooler.model.options import Options, parse_options
from spooler.model.units import parse_count

_SHORT = {
    "J": "job-name", "c": "cpus-per-task", "n": "ntasks", "N": "nodes", "o": "output", "e": "error", "D": "chdir",
    "t": "time", "a": "array", "G": "gpus", "d": "dependency", "p": "partition", "A": "account", "q": "qos",
}  # fmt: skip


def flags_in(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The (long name, value) pairs of one line."""
    rest = list(words)
    while rest:
        word = rest.pop(0)
        if word.startswith("--"):
            name, _, value = word[2:].partition("=")
        elif word.startswith("-") and len(word) > 1:
            name, value = _SHORT.get(word[1], word[1]), word[2:]
        else:
            raise SpoolError(f"{quote(word)} is not an option")
        if not value and rest and not rest[0].startswith("-"):
            value = rest.pop(0)
        yield name.lower(), value


def translate(flags: dict[str, str], script_name: str) -> tuple[Options, list[str]]:
    """Our options, and a note for each of Slurm's that has no meaning here."""
    left = dict(flags)
    values: dict[str, object] = {}

    def count(name: str, text: str) -> int:
        try:
            return parse_count(text, least=1)
        except ValueError as error:
            raise SpoolError(f"--{name} {quote(text)} {error}") from None

    if (nodes := count("nodes", left.pop("nodes", "1").partition("-")[0])) > 1:
        raise SpoolError(f"--nodes asks for {nodes} machines, and a spool has one")
    if "array" in left:
        raise SpoolError("--array is not supported by this version of Spooler")
    sizes = {
        name: count(name, left.pop(name)) for name in ("cpus-per-task", "ntasks", "ntasks-per-node") if name in left
    }
    if sizes:
        values["cpus"] = sizes.get("cpus-per-task", 1) * sizes.get("ntasks", sizes.get("ntasks-per-node", 1))
    if "job-name" in left:
        values["name"] = left.pop("job-name")
    if "chdir" in left:
        values["cwd"] = left.pop("chdir")
    if "output" in left:
        fields = {"j": "{id}", "A": "{id}", "x": str(values.get("name", script_name)), "%": "%"}
        values["output"] = re.sub(r"%([jAx%])", lambda match: fields[match[1]], left.pop("output"))
    notes = [f"#SBATCH {'--' if len(name) > 1 else '-'}{name} has no effect here" for name in left]
    return parse_options(values), notes
