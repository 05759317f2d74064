"""``#SBATCH`` lines, read with Slurm's meanings and turned into our options."""

import re
from collections.abc import Iterator, Sequence

from spooler.model.errors import SpoolError, quote
from spooler.model.options import Options, parse_options
from spooler.model.units import parse_count, parse_size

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
        values["array"] = left.pop("array")
    sizes = {
        name: count(name, left.pop(name)) for name in ("cpus-per-task", "ntasks", "ntasks-per-node") if name in left
    }
    if sizes:
        values["cpus"] = sizes.get("cpus-per-task", 1) * sizes.get("ntasks", sizes.get("ntasks-per-node", 1))
    gpus = [_gpus(left.pop(name)) for name in ("gpus", "gpus-per-node") if name in left]
    if wanted := [part[4:] for part in left.get("gres", "").lower().split(",") if part.partition(":")[0] == "gpu"]:
        gpus.append(sum(map(_gpus, wanted)))
        del left["gres"]
    if gpus:
        values["gpus"] = max(gpus)
    cards = max(gpus, default=0)
    if cards and "cpus-per-gpu" in left:
        values["cpus"] = cards * count("cpus-per-gpu", left.pop("cpus-per-gpu"))
    for name, times in (("mem-per-gpu", cards), ("mem-per-cpu", parse_count(values.get("cpus", 1))), ("mem", 1)):
        if name in left and (size := times * _size(name, left.pop(name))):  # 0 is "all there is"
            values["mem"] = f"{size}B"
    if seconds := _seconds(left.pop("time", "0")):
        values["time"] = f"{seconds}s"
    if "dependency" in left:
        values |= _dependencies(left.pop("dependency"))
    if "job-name" in left:
        values["name"] = left.pop("job-name")
    if "chdir" in left:
        values["cwd"] = left.pop("chdir")
    if "output" in left:
        fields = {"j": "{id}", "A": "{id}", "x": str(values.get("name", script_name)), "%": "%"}
        fields |= {"j": "{id}_{task}", "a": "{task}"} if "array" in values else {"a": "0"}
        values["output"] = re.sub(r"%[0-9]*([jAax%])", lambda match: fields[match[1]], left.pop("output"))
    notes = [f"#SBATCH {'--' if len(name) > 1 else '-'}{name} has no effect here" for name in left]
    return parse_options(values), notes


def _gpus(text: str) -> int:
    """``2``, ``a100:2`` or ``a100``."""
    last = text.rpartition(":")[2]
    return int(last) if re.fullmatch("[0-9]{1,6}", last) else 1


def _size(name: str, text: str) -> int:
    try:
        return parse_size(f"{text}M" if text.isdecimal() else text)
    except ValueError as error:
        raise SpoolError(f"--{name} {quote(text)} {error}") from None


def _seconds(text: str) -> int:
    """Minutes, M:S, H:M:S, D-H, D-H:M or D-H:M:S. 0 is no limit."""
    if text.lower() in ("infinite", "unlimited"):
        return 0
    match = re.fullmatch(r"(?:([0-9]{1,6})-)?([0-9]{1,6}(?::[0-9]{1,6}){0,2})", text)
    if not match:
        raise SpoolError(f"--time {quote(text)} is not a time as Slurm writes it; write 90, 1:30:00 or 1-12:00:00")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def _dependencies(text: str) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for part in text.split(","):
        kind, *jobs = part.split(":")
        if kind not in ("afterok", "afterany") or not jobs or "?" in part:
            raise SpoolError(f"--dependency {quote(text)}: only afterok:JOB and afterany:JOB work here")
        found.setdefault("after" if kind == "afterok" else "after_any", []).extend(jobs)
    return found
