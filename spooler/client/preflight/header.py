"""Warns when a command runs a script in place, so that the options in the script's header are passed over."""

import os
from collections.abc import Sequence
from pathlib import Path

from spooler.client.preflight.surroundings import Surroundings
from spooler.client.preflight.wording import submit_line, without_slurm
from spooler.model.errors import SpoolError
from spooler.model.flags import flag_of
from spooler.model.invocation import is_shell
from spooler.model.options import Options
from spooler.model.script import Script, has_options, read_script


def header_warning(job: Surroundings, path: str, words: Sequence[str], index: int, spool: str | None) -> str | None:
    """Returns the warning for the script at ``path``, or None if the job's options give all that its header asks.

    ``words[index]`` names the script in the command.
    """
    given, name = job.own, words[index]
    if not has_options(Path(path)):
        return None
    try:
        script = read_script(Path(path), given._replace(command=None))
    except SpoolError as error:
        is_deliberate = any(value is not None for value in (given.cpus, given.mem, given.gpus, given.time))
        return None if is_deliberate else f"a command does not read the header of {name}, which has an error: {error}"
    if not (missed := _missed(script.options, given)):
        return None
    is_direct = tuple(words) == given.command  # and not within a shell line
    is_plain_line = isinstance(given.command, str) and given.command.split() == list(words) and "$" not in words
    if (is_direct or is_plain_line) and _runs_alike(script, words[:index]):
        original = name if not given.cwd and os.path.exists(name) else os.path.normpath(path)
        options, rest = given._replace(command=None), [original, *words[index + 1 :]]
    elif is_direct:
        from_cwd = os.path.normpath(path) if "cwd" in missed else name
        options, rest = script.options, ["--", *words[:index], from_cwd, *words[index + 1 :]]
    elif isinstance(given.command, tuple):  # a shell line has to stay as it is, and so has to run where it does
        options, rest = script.options._replace(cwd=given.cwd), ["--", *given.command]
    else:
        options, rest = script.options._replace(cwd=given.cwd, command=given.command), []
    line = submit_line(options, rest, spool, given.env)
    flags = ", ".join(map(flag_of, missed))
    return f"a command does not read the header of {name}, so the job goes without its {flags}; write {line}"


def _missed(asked: Options, given: Options) -> list[str]:
    """Returns the options that only the header sets."""
    missed = {key: value for key, value in without_slurm(asked).given().items() if value != getattr(given, key)}
    if all(name in given.env for name in missed.get("env", ())):
        missed.pop("env", None)
    missed.pop("no_default", None)
    if missed.get("cpus") == 1 and not asked.gpus:  # the default
        del missed["cpus"]
    return list(missed)


def _runs_alike(script: Script, before: Sequence[str]) -> bool:
    """Tells whether submitting the script itself would run it as the words before its name do."""
    if script.looks_beside_itself or len(before) > 1:
        return False
    if not before:
        return True
    if not script.interpreter:
        return before[0] in ("python", "python3")
    own = os.path.basename(script.interpreter[-1 if script.interpreter[0].endswith("/env") else 0])
    return is_shell(own) and os.path.basename(before[0]) in (own, "sh" if own == "bash" else own)
