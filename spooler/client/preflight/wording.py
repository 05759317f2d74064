"""Spells the command line that a warning suggests."""

from collections.abc import Collection, Sequence

from spooler.model.flags import flags_of
from spooler.model.options import Options


def submit_line(
    options: Options, rest: Sequence[str], spool: str | None, private: Collection[str], command: str = "submit"
) -> str:
    """Returns a ``spoolctl submit`` line, or one of another ``command``, in backticks, quoted for a shell.

    The variables named in ``private`` may hold secrets, so the line leaves them out and a reminder follows it.
    """
    import shlex

    env = {name: value for name, value in without_slurm(options).env.items() if name not in private}
    words = ["spoolctl", *(["--spool", spool] if spool else []), command, *flags_of(options._replace(env=env)), *rest]
    left_out = " and ".join(flag for flag, is_given in (("--env", private), ("--notify", options.notify)) if is_given)
    return f"`{shlex.join(words)}`" + (left_out and f", with your {left_out} flags")


def without_slurm(options: Options) -> Options:
    """Returns the options without the variables that reading ``#SBATCH`` lines adds of its own accord."""
    from spooler.model.sbatch import GPU_BIND, TASKS

    added = ("SLURM_CPUS_PER_TASK", GPU_BIND, TASKS)
    return options._replace(env={name: value for name, value in options.env.items() if name not in added})
