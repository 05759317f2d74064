"""Finds a job's calls of ``conda activate``, ``module load`` and their kin, and tells which of them cannot work.

These tools are shell functions, which a job's shell does not inherit; ``daemon/launch/shell_functions.py`` supplies
them. The search is by pattern, and passes over what a variable hides. ``notes_on`` follows the user's paths, so it runs
in a process of the user's: the client for a submit, and a helper for a drop.

The same search finds code that counts on ``PYTHONPATH`` being unset, for ``daemon/launch/pythonpath.py``.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from spooler.model.errors import SpoolError
from spooler.model.text import decode, read_start

SOURCE_ACTIVATE, MODULE = "source activate", "module"
JOINS_PYTHONPATH, TESTS_PYTHONPATH = "joins PYTHONPATH", "tests PYTHONPATH"
"""These stand in a ``ToolCall`` in the place of a tool."""
POSIX_SHELLS = ("bash", "sh", "dash", "zsh", "ksh")
_SHELLS = (*POSIX_SHELLS, "csh", "tcsh", "fish")
_MOST_TEXT, _MOST_CALLS, _MOST_SCRIPTS = 256 << 10, 8, 4

_CALL = r"""(?mx)(?:^|[;&|({]|[ \t]-[a-z]{0,8}c[ \t]+['"]|\b(?:then|do|else|if)[ \t])[ \t]{0,80}(?:
      (?P<tool>conda|mamba|micromamba|source|\.)[ \t]+activate(?![\w./-])(?:[ \t]+(?P<name>[^\s;&|)<>\#]{1,200}))?
      | (?P<module>module[ \t]+(?:load|add|purge|use|swap|switch|restore|unload)\b|ml[ \t]+\w))"""
_COMMENT = r"(?m)^[ \t]*#.*"
_SETS_UP = (
    r"(?m)(?:^|[;&])[ \t]{0,80}(?:source|\.)[ \t]+(?![ \t]|activate\b|\S{0,200}\.bashrc)"
    r"|\beval\b|\bPATH=|(conda|mamba|module) ?\(\)"
)
_MAKES_ENVIRONMENT = r"(conda|mamba)[ \t]+(env[ \t]+)?(create|update)|CONDA_ENVS_|MAMBA_ROOT_PREFIX"
_ONLY_IF_PYTHONPATH_IS_SET = r"\$\{PYTHONPATH:?\+[^\s}]{0,200}\}"
_VALUE_OF_PYTHONPATH = r"\$(?:PYTHONPATH\b|\{PYTHONPATH(?::?-)?\})"
_USES_OF_PYTHONPATH = {
    JOINS_PYTHONPATH: rf'PYTHONPATH=(?:"?{_VALUE_OF_PYTHONPATH}"?:|[^\n;=]{{0,500}}:"?{_VALUE_OF_PYTHONPATH})',
    TESTS_PYTHONPATH: rf'\$\{{PYTHONPATH:?[-=][^}}]|[ \t]-[zn][ \t]"?{_VALUE_OF_PYTHONPATH}',
}
_SCRIPT_NAME = r"(?<![\w./$}-])[\w./-]{1,200}\.sh\b"
_PLAIN_NAME = r"\w[\w.+-]*|~?/[\w./+-]+"


class ShellCommand(NamedTuple):
    """A command that starts a shell, such as ``bash -e job.sh`` or ``env sh -c LINE``."""

    shell: str
    operand: int
    """The index of the word that is the script's path, or the line."""
    is_line: bool

    @classmethod
    def of(cls, words: Sequence[str]) -> "ShellCommand | None":
        first = int(len(words) > 1 and os.path.basename(words[0]) == "env")
        # The kernel passes all that follows env on a #! line as one word.
        names = words[first].removeprefix("-S").split() if words else []
        if (shell := os.path.basename(names[0] if first and names else "".join(words[:1]))) not in _SHELLS:
            return None
        is_line = is_value = False
        for index, word in enumerate(words[first + 1 :], first + 1):
            if not is_value and not word.startswith(("-", "+")):
                return cls(shell, index, is_line)
            is_short = not is_value and not word.startswith("--")
            is_line, is_value = is_line or (is_short and "c" in word), is_short and word[-1] in "oO"
        return None


class ToolCall(NamedTuple):
    """One use of a tool in a job's shell code."""

    tool: str
    name: str
    """The environment that must exist by the job's start. It is empty if that cannot be told."""
    shell: str
    is_reached: bool
    """Whether Spooler can give this shell its functions."""
    is_set_up: bool
    """Whether the code before it may have defined the tool by itself."""

    @property
    def needs_function(self) -> bool:
        """False for a use of ``PYTHONPATH``."""
        return self.tool not in _USES_OF_PYTHONPATH


def calls_from_json(values: Sequence[Sequence[object]]) -> tuple[ToolCall, ...]:
    return tuple(
        ToolCall(str(tool)[:20], str(name)[:200], str(shell)[:20], bool(is_reached), bool(is_set_up))
        for tool, name, shell, is_reached, is_set_up in (
            one for one in values[:_MOST_CALLS] if len(one) == len(ToolCall._fields)
        )
    )


def calls_in(words: Sequence[str], folder: str | None, script: str | None = None) -> tuple[ToolCall, ...]:
    """Returns the calls in a command's shell line or script, and in the scripts that those name.

    Scripts are looked for in ``folder``, if there is one. ``script`` is the path of the job's own.
    """

    def read(name: str) -> str:
        path = script if name == script else folder and not name.startswith("/") and os.path.join(folder, name)
        with contextlib.suppress(OSError, SpoolError):
            return decode(read_start(path, _MOST_TEXT)) if path else ""
        return ""

    if command := ShellCommand.of(words):
        code = words[command.operand][:_MOST_TEXT] if command.is_line else read(words[command.operand])
        calls = list(_calls(code, command.shell, command.shell in POSIX_SHELLS))
        names = re.findall(_SCRIPT_NAME, re.sub(_COMMENT, "", code)) if folder and ".sh" in code else []
    else:
        calls, names = [], [word for word in words[:4] if word.endswith(".sh")]
    for code in map(read, list(dict.fromkeys(names))[:_MOST_SCRIPTS]):
        started = (
            ShellCommand.of([*code[2:200].partition("\n")[0].split(None, 1), "script"]) if code[:2] == "#!" else None
        )
        shell = started.shell if started else "bash"
        calls += _calls(code, shell, shell == "bash")
    return tuple(dict.fromkeys(calls))[:_MOST_CALLS]


def _calls(code: str, shell: str, is_reached: bool) -> Iterator[ToolCall]:
    if "PYTHONPATH" in code:
        uses = re.sub(_ONLY_IF_PYTHONPATH_IS_SET, "", re.sub(_COMMENT, "", code))
        for use, pattern in _USES_OF_PYTHONPATH.items():
            if re.search(pattern, uses):
                yield ToolCall(use, "", "", is_reached=False, is_set_up=False)
    if "activate" not in code and "module" not in code and "ml " not in code:
        return
    code = re.sub(_COMMENT, "", code)
    set_up, may_make = re.search(_SETS_UP, code), re.search(_MAKES_ENVIRONMENT, code)
    set_up_at = set_up.start() if set_up else len(code)
    for _, match in zip(range(100), re.finditer(_CALL, code), strict=False):
        tool = MODULE if match["module"] else SOURCE_ACTIVATE if match["tool"] in ("source", ".") else match["tool"]
        name = (match["name"] or "").strip("'\"")
        if tool == SOURCE_ACTIVATE and not name:  # a venv's, as likely as not
            continue
        name = name if re.fullmatch(_PLAIN_NAME, name) and not may_make else ""
        yield ToolCall(tool, name, shell, is_reached, set_up_at < match.start())
        if tool == MODULE:  # a module may bring conda
            set_up_at = min(set_up_at, match.start())


def notes_on(calls: Sequence[ToolCall], environment: Mapping[str, str], is_remote: bool, must_exist: bool) -> list[str]:
    """Returns a note for each call that is going to fail in this environment.

    ``must_exist`` is False if another job may yet make the conda environment.
    """
    notes = []
    for call in calls:
        what = {MODULE: "module load", SOURCE_ACTIVATE: SOURCE_ACTIVATE}.get(call.tool, f"{call.tool} activate")
        if trouble := _trouble(call, environment, is_remote, must_exist):
            notes.append(f"{what} will fail: {trouble}")
    return list(dict.fromkeys(notes))


def notes_from_json(calls: Sequence[Sequence[object]], environment: Mapping[str, str], is_remote: bool) -> list[str]:
    """``notes_on`` for a drop that is about to start, as a helper process is asked."""
    return notes_on(calls_from_json(calls), environment, is_remote, must_exist=True)


def _trouble(call: ToolCall, environment: Mapping[str, str], is_remote: bool, must_exist: bool) -> str | None:
    if call.is_set_up or not call.needs_function:
        return None
    own_set_up = "source its init script" if call.tool == MODULE else "source its etc/profile.d script"
    if is_remote:
        return f"a Dask worker's shell does not have it; {own_set_up} first"
    if not call.is_reached or (call.tool == SOURCE_ACTIVATE and call.shell in ("sh", "dash")):
        return f"Spooler cannot set it up for this {call.shell} script; start the script with #!/bin/bash"
    if call.tool == MODULE:
        has_module = environment.get("MODULESHOME") or "BASH_FUNC_module%%" in environment or "BASH_ENV" in environment
        return None if has_module else f"neither Lmod nor Environment Modules was found; {own_set_up} first"
    if not (program := _program(call.tool, environment)):
        missing = "conda" if call.tool == SOURCE_ACTIVATE else call.tool
        return f"no {missing} was found; {own_set_up} first, or give the job --python PREFIX"
    if must_exist and call.name and _is_unknown(call.name, program, environment):
        return f"there is no environment {call.name}, unless it is made before the job starts"
    return None


def _program(tool: str, environment: Mapping[str, str]) -> str | None:
    """Finds a tool's program as ``functions.sh`` does."""
    conda, mamba = environment.get("CONDA_EXE", ""), environment.get("MAMBA_EXE", "")
    name = "conda" if tool == SOURCE_ACTIVATE else tool
    known = {
        "conda": [conda],
        "mamba": [mamba * mamba.endswith("/mamba"), conda and f"{os.path.dirname(conda)}/mamba"],
        "micromamba": [mamba * mamba.endswith("/micromamba")],
    }
    on_path = [os.path.join(folder, name) for folder in os.get_exec_path(environment)]
    return next((path for path in (*known.get(name, ()), *on_path) if os.path.isfile(path)), None)


def _is_unknown(name: str, program: str, environment: Mapping[str, str]) -> bool:
    """Tells whether an environment is in none of the places where conda and mamba keep them. A doubt is a no."""
    home = environment.get("HOME", "/")
    if "/" in name:
        return not os.path.isdir(home + name[1:] if name.startswith("~") else name)
    roots = [os.path.dirname(os.path.dirname(os.path.realpath(program))), environment.get("MAMBA_ROOT_PREFIX", "")]
    roots += [f"{home}/{folder}" for folder in (".conda", ".mamba", "micromamba", ".local/share/mamba")]
    folders = [f"{root}/envs" for root in roots if root]
    folders += ":".join(environment.get(key, "") for key in ("CONDA_ENVS_PATH", "CONDA_ENVS_DIRS")).split(":")
    if name in ("base", "root") or any(os.path.isdir(f"{folder}/{name}") for folder in folders if folder):
        return False
    places = (*roots, home, f"{home}/.config/conda", "/etc/conda", environment.get("CONDA_PREFIX", ""))
    settings = [f"{place}/{file}" for place in places if place for file in (".condarc", "condarc", ".mambarc")]
    for path in (*settings, environment.get("CONDARC", ""), environment.get("MAMBARC", "")):
        with contextlib.suppress(OSError, SpoolError):
            if b"envs_" in read_start(path, _MOST_TEXT):  # it names more folders
                return False
    return True
