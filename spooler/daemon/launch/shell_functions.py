"""Makes a job's shells read ``shell/functions.sh``, so that ``conda activate`` and ``module load`` work in them.

Every bash of the job reads it as ``BASH_ENV``. The functions are not exported instead, since a script that loads
conda's own would then export half of those to the scripts that it starts. Other shells have no such variable, so the
job's first one is told to read the file, if its code calls one of the tools.
"""

import os
import re
from collections.abc import Mapping, Sequence

from spooler.executor.protocol import Launch
from spooler.model.shell_tools import POSIX_SHELLS, SOURCE_ACTIVATE, ShellCommand, ToolCall

_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "shell")
_FUNCTIONS = os.path.join(_FOLDER, "functions.sh")
_BASH_ENV = re.sub(r"[$`\\]", r"\\\g<0>", _FUNCTIONS)  # bash expands the variable's value
_READ_FUNCTIONS = '. "$SPOOL_SHELL_FUNCTIONS"; '
_PATH_WITH_SLURM = "SPOOL_SLURM_PATH"


def path_for_login_shell(interpreter: Sequence[str] | None, env: Mapping[str, str]) -> dict[str, str]:
    """Returns the variable from which ``functions.sh`` finds Slurm's commands again, after a profile has reset PATH."""
    is_login = re.search(r"\s(--login|-[a-z]*l)", " ".join(interpreter or ()))
    return {_PATH_WITH_SLURM: env.get("PATH", "")} if is_login else {}


def with_shell_functions(launch: Launch, calls: Sequence[ToolCall]) -> Launch:
    """Returns the launch of a command with the functions, or as it is if its environment shows none of the tools."""
    env, calls = launch.env, [call for call in calls if call.needs_function]
    if not calls and not _lacks_functions(env) and _PATH_WITH_SLURM not in env:
        return launch
    env = env | {"BASH_ENV": _BASH_ENV, "SPOOL_BASH_ENV": env.get("BASH_ENV", ""), "SPOOL_SHELL_FUNCTIONS": _FUNCTIONS}
    if any(call.tool == SOURCE_ACTIVATE for call in calls):
        env["PATH"] = os.pathsep.join([_FOLDER, *os.get_exec_path(env)])  # ahead of a venv's file of that name
    return launch._replace(env=env, argv=_reading_functions(launch.argv) if calls else launch.argv)


def _lacks_functions(env: Mapping[str, str]) -> bool:
    return "CONDA_EXE" in env or "MAMBA_EXE" in env or ("MODULESHOME" in env and "BASH_FUNC_module%%" not in env)


def _reading_functions(argv: list[str]) -> list[str]:
    command = ShellCommand.of(argv)
    if not command or command.shell not in POSIX_SHELLS:
        return argv
    shell, operand, arguments = argv[: command.operand], argv[command.operand], argv[command.operand + 1 :]
    if command.is_line:  # bash too, which passes over BASH_ENV if it takes itself to be started by sshd
        return [*shell, _READ_FUNCTIONS + operand, *arguments]
    if command.shell == "bash" and "--posix" not in shell:
        return argv
    flags = [word for word in shell if word not in ("-", "--")]
    return [*flags, "-c", _READ_FUNCTIONS + '. "$0"', operand if "/" in operand else f"./{operand}", *arguments]
