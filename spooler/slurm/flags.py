"""The flags of ``srun`` and ``salloc``. Those that ask for resources are sbatch's, and are translated as those are."""

from collections.abc import Mapping, Sequence

from spooler.model.errors import SpoolError
from spooler.model.sbatch import GPU_BIND
from spooler.model.sbatch_line import SBATCH, Grammar, split_command_line
from spooler.slurm.console import Failure

_BAD_FLAG = 255
_ONLY_SBATCHS = frozenset(
    "array batch export-file ignore-pbs no-requeue parsable requeue test-only wait wrap".split()  # noqa: SIM905
)
_SWITCHES = frozenset(
    """disable-status exact external-launcher label multi-prog no-allocate overlap preserve-env quit-on-interrupt
    unbuffered""".split()  # noqa: SIM905
)
_OPTIONAL = frozenset({"bcast", "compress", "immediate", "kill-on-bad-exit", "pty", "x11"})
_WITH_VALUE = frozenset(
    """accel-bind cpu-bind cpu_bind epilog het-group jobid mem_bind mpi prolog relative slurmd-debug task-epilog
    task-prolog threads wait""".split()  # noqa: SIM905
)
_SHORT = {
    "E": "preserve-env", "I": "immediate", "K": "kill-on-bad-exit", "l": "label", "r": "relative", "T": "threads",
    "u": "unbuffered", "W": "wait", "X": "disable-status", "Z": "no-allocate",
}  # fmt: skip

SRUN = Grammar(
    known=SBATCH.known - _ONLY_SBATCHS | _SWITCHES | _OPTIONAL | _WITH_VALUE,
    switches=SBATCH.switches - _ONLY_SBATCHS | _SWITCHES,
    optional=SBATCH.optional | _OPTIONAL,
    short={**SBATCH.short, **_SHORT},
)
SALLOC = Grammar(
    known=SBATCH.known - _ONLY_SBATCHS - {"error", "export", "input", "open-mode", "output"}
    | {"bell", "immediate", "kill-command", "no-bell", "no-shell", "x11"},
    switches=SBATCH.switches - _ONLY_SBATCHS | {"bell", "no-bell", "no-shell"},
    optional=SBATCH.optional | {"immediate", "kill-command", "x11"},
    short={**SBATCH.short, "I": "immediate", "K": "kill-command"},
)

RESOURCES = frozenset(
    """cpus-per-gpu cpus-per-task gpus gpus-per-node gpus-per-socket gpus-per-task gres nodes ntasks ntasks-per-gpu
    ntasks-per-node""".split()  # noqa: SIM905
)
"""The flags that size a step, and outside a job also the job that is queued for it."""
OF_STEP = (
    _SWITCHES
    | _OPTIONAL
    | _WITH_VALUE
    | {"chdir", "error", "export", "input", "open-mode", "output", "overcommit", "quiet", "verbose"}
)
"""The flags that bear only on how the ranks are started."""
_REFUSED = frozenset(
    """container container-id epilog het-group multi-prog no-allocate no-shell prolog task-epilog
    task-prolog""".split()  # noqa: SIM905
)
"""Without their effect, something else would run than the user means."""

_VARIABLES = {
    "SLURM_CPU_BIND": "cpu-bind", "SLURM_EXACT": "exact", "SLURM_EXCLUSIVE": "exclusive", "SLURM_EXPORT_ENV": "export",
    "SRUN_EXPORT_ENV": "export", "SLURM_KILL_BAD_EXIT": "kill-on-bad-exit", "SLURM_LABELIO": "label",
    "SLURM_MPI_TYPE": "mpi", "SLURM_OPEN_MODE": "open-mode", "SLURM_OVERCOMMIT": "overcommit",
    "SLURM_OVERLAP": "overlap", "SLURM_STDERRMODE": "error", "SLURM_STDINMODE": "input", "SLURM_STDOUTMODE": "output",
    "SLURM_UNBUFFEREDIO": "unbuffered", "SLURM_WAIT": "wait", "SRUN_CPUS_PER_TASK": "cpus-per-task",
    GPU_BIND: "gpu-bind",
}  # fmt: skip


def read(words: Sequence[str], grammar: Grammar, command: str) -> tuple[dict[str, str], list[str]]:
    """Returns the flags by their long names, and the command that follows them."""
    try:
        flags, rest = split_command_line(words, grammar)
    except SpoolError as error:
        raise Failure(f'{error}; try "{command} --help"', _BAD_FLAG) from None
    if "cpu_bind" in flags:
        flags["cpu-bind"] = flags.pop("cpu_bind")
    if refused := sorted(flags.keys() & _REFUSED):
        raise SpoolError(f"--{refused[0]} does not work here")
    return flags, rest


def from_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Returns the flags that srun's input variables stand for."""
    found: dict[str, str] = {}
    for variable, name in _VARIABLES.items():
        value = env.get(variable)
        if name in SRUN.switches or name == "exclusive":
            found |= {} if value is None or value.lower() in ("0", "no") else {name: ""}
        elif value:
            found[name] = value
    return found


def spelled(flags: Mapping[str, str]) -> list[str]:
    """The reverse of ``read``, for srun's flags."""
    is_bare = SRUN.switches | SRUN.optional
    return [f"--{name}" if name in is_bare and not value else f"--{name}={value}" for name, value in flags.items()]
