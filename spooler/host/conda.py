"""Activates a conda environment by its prefix, in the steps that ``conda activate`` takes.

It needs no conda, which the job's owner may not have, and which takes half a second to start. It runs the
environment's scripts, so ``activate`` is called only in a helper process of that user.
"""

import contextlib
import itertools
import json
import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence

from spooler.model import following
from spooler.model.errors import SpoolError, explain

_SCRIPTS, _PACKAGE_VARIABLES, _STATE = "etc/conda/activate.d", "etc/conda/env_vars.d", "conda-meta/state"
_UNSET = "***unset***"
_SHELLS_OWN = ("PWD", "OLDPWD", "SHLVL", "_", "BASH_ENV")
# Reports each script's exit status and then the environment, on a descriptor that the scripts' children do not get.
_RUN_SCRIPTS = r"""
exec {_spooler_report}>&1 >/dev/null
_spooler_scripts=("$@")
set --
for _spooler_script in "${_spooler_scripts[@]}"; do
  . "$_spooler_script" {_spooler_report}>&-
  builtin printf '%s ' "$?" >&"$_spooler_report"
done
builtin printf '\n' >&"$_spooler_report"
exec /usr/bin/env -0 >&"$_spooler_report"
"""


def fingerprint(prefix: str) -> list[int] | None:
    """Returns a value that changes when the environment's activation may, or None if this is no conda environment."""
    if not following.is_dir(f"{prefix}/conda-meta"):
        return None
    stamps = []
    for name in ("conda-meta", _STATE, _SCRIPTS, _PACKAGE_VARIABLES):
        paths = [path := f"{prefix}/{name}"]
        if name in (_SCRIPTS, _PACKAGE_VARIABLES):
            with contextlib.suppress(OSError), following.Following(path), os.scandir(path) as entries:
                paths += [entry.path for entry in itertools.islice(entries, 100)]
        stamps += [found.st_ctime_ns for found in map(following.stat, paths) if found]
    return stamps


def activate(prefix: str, environment: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """Returns the environment with ``prefix`` active in place of any other, and notes on scripts that failed."""
    env, notes = dict(environment), list[str]()
    level = int(text) if (text := env.get("CONDA_SHLVL", "")).isdecimal() else 0
    path = os.get_exec_path(env)
    if old := env.get("CONDA_PREFIX"):
        level = max(level, 1)
        with contextlib.suppress(SpoolError):  # the job does not need that environment to be sound
            env = _run(_files(f"{old}/etc/conda/deactivate.d", ".sh")[::-1], env, [])
            for name in _variables(old):
                env.pop(name, None)
                if (saved := env.pop(f"__CONDA_SHLVL_{level - 1}_{name}", None)) is not None:
                    env[name] = saved
        path = [folder for folder in os.get_exec_path(env) if folder != f"{old}/bin"]
        env[f"CONDA_PREFIX_{level}"] = old
    variables = _variables(prefix)
    env |= {f"__CONDA_SHLVL_{level}_{name}": env[name] for name in variables if name in env}  # for conda deactivate
    parent, name = os.path.split(prefix)
    name = name if parent.endswith("/envs") else "base" if os.path.isdir(f"{prefix}/condabin") else prefix
    env |= variables | {
        "PATH": os.pathsep.join([f"{prefix}/bin", *path]),
        "CONDA_PREFIX": prefix,
        "CONDA_SHLVL": str(level + 1),
        "CONDA_DEFAULT_ENV": name,
        "CONDA_PROMPT_MODIFIER": f"({name}) ",
    }
    return _run(_files(f"{prefix}/{_SCRIPTS}", ".sh"), env, notes), notes


def _files(folder: str, suffix: str = "") -> list[str]:
    try:
        return sorted(f"{folder}/{name}" for name in os.listdir(folder) if name.endswith(suffix))
    except FileNotFoundError:
        return []
    except OSError as error:
        raise SpoolError(f"cannot read {folder}: {error.strerror}") from None


def _variables(prefix: str) -> dict[str, str]:
    """Returns the variables that the environment's packages set, and those of ``conda env config vars``."""
    found: dict[str, object] = {}
    for path in (*_files(f"{prefix}/{_PACKAGE_VARIABLES}"), state := f"{prefix}/{_STATE}"):
        try:
            with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
                table = json.load(file)
                found.update(table.get("env_vars", {}) if path == state else table)
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise SpoolError(f"cannot read {path}: {explain(error)}") from None
    return {name: str(value) for name, value in found.items() if value != _UNSET}


def _run(scripts: Sequence[str], env: dict[str, str], notes: list[str]) -> dict[str, str]:
    """Sources scripts in one bash, and returns the environment that they leave.

    As under conda, a script that returns an error does not stop the others. It gets a note.
    """
    if not scripts:
        return env
    kept = {name: env[name] for name in _SHELLS_OWN if name in env}
    # Files, since a pipe would stay open in whatever a script leaves running.
    with tempfile.TemporaryFile() as report, tempfile.TemporaryFile() as errors:
        bash = ["/bin/bash", "--norc", "-c", _RUN_SCRIPTS, "bash", *scripts]
        given = {name: value for name, value in env.items() if name != "BASH_ENV"}
        code = subprocess.call(bash, env=given, stdin=subprocess.DEVNULL, stdout=report, stderr=errors)
        report.seek(0)
        errors.seek(0)
        codes, _, variables = os.fsdecode(report.read()).partition("\n")
        said = errors.read().decode(errors="replace").strip().rpartition("\n")[2][:300]
    if not variables:
        script = scripts[min(len(codes.split()), len(scripts) - 1)]
        raise SpoolError(f"{script} ended the shell with exit code {code}" + f": {said}" * bool(said))
    for script, status in zip(scripts, codes.split(), strict=False):
        if status != "0":
            notes.append(f"{script} returned {status}" + f": {said}" * bool(said))
    after = dict(item.split("=", 1) for item in variables.split("\0") if "=" in item)
    return {name: value for name, value in after.items() if name not in _SHELLS_OWN} | kept
