"""What is kept of a script's ``#SBATCH`` flags besides our options, for its variables and for Slurm's commands."""

from collections.abc import Mapping
from typing import Any, NamedTuple

PARTITION = "main"
"""The name of the one partition that a spool stands for."""
CLUSTER = "spooler"
LONGEST_TEXT = 4096
MOST_NOTES = 30
"""How many notes a script's header gets of each kind."""


class SlurmJob(NamedTuple):
    """The contents of ``Status.slurm`` and ``JobSpec.slurm``. An empty or 0 field was not asked for."""

    submit_dir: str = ""
    """Where ``sbatch`` was run. It is empty for a drop and for ``spoolctl submit``."""
    command: str = ""
    """The path of the script that ``sbatch`` was given."""
    partition: str = ""
    account: str = ""
    comment: str = ""
    wckey: str = ""
    output: str = ""
    """The ``output`` option. ``log_paths.log_files`` fills in its placeholders, and those of the next two."""
    error: str = ""
    input: str = ""
    truncates: bool = False
    """Whether each attempt empties ``output`` and ``error`` first."""
    requeue: bool | None = None
    """True for ``--requeue``, and False for ``--no-requeue``."""
    exclusive: bool = False
    tasks: int = 0
    tasks_per_node: int = 0
    cpus_per_task: int = 0
    mem_flag: str = ""
    """The flag that set its memory, such as ``mem-per-cpu``."""
    uses_login: bool = False
    """Whether ``--export`` has it start from its owner's login environment."""
    mail_user: str = ""
    mail_on: str = ""
    """The occasions for mail, as in ``notify_on``, with commas between."""
    gpus_per_task: int = 0
    has_srun_on_path: bool = False
    """Whether it inherits a PATH on which the first ``srun`` is one that ``install --slurm`` wrote."""
    needs_tmpdir: bool = False
    """Whether a script of ``sbatch`` reads ``$TMPDIR`` with no default, as it may under Slurm."""

    @property
    def is_from_sbatch(self) -> bool:
        """Whether Slurm's defaults hold for it, in place of ours."""
        return bool(self.submit_dir)

    @property
    def mail_occasions(self) -> tuple[str, ...]:
        return tuple(filter(None, self.mail_on.split(",")))

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in self._asdict().items() if value != self._field_defaults[key]}

    @classmethod
    def of(cls, data: Mapping[str, Any] | None) -> "SlurmJob":
        """The reverse of ``to_json``. It takes any job's ``Status.slurm``, which is None for most."""
        return cls(**{key: value for key, value in (data or {}).items() if key in cls._fields})
