"""How an accepted job is to be run: all that the ledger keeps besides its status."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from spooler.model.job_command import JobCommand
from spooler.model.options import Options, parse_options
from spooler.model.shell_tools import ToolCall, calls_from_json
from spooler.model.slurm_job import SlurmJob
from spooler.model.submission import Environment
from spooler.model.ulimits import Ulimits


@dataclass(frozen=True)
class JobSpec:
    """What to run for a job, and with what options. With no script and no ``options.command``, it is a function."""

    options: Options = field(default_factory=Options)
    script: tuple[str, ...] = ()
    """A file in the job's folder, and its arguments."""
    script_interpreter: tuple[str, ...] = ()
    """The command that runs the script. If it is empty, the job's Python does."""
    python: str | None = None
    """The submitter's interpreter. Unlike the option, it leaves PATH alone."""
    umask: int | None = None
    environment: Environment | None = None
    """The submitter's environment. None means the owner's login environment."""
    is_for_slurm: bool = False
    lines: Sequence[str] = field(default=(), repr=False)
    """The lines of an ``each`` list. They are set only until the job is in the ledger, which stores them apart."""
    obstacle: str | None = None
    """Why no further attempt can start, if something that the job needs was lost with the ledger."""
    cwd_pattern: str = ""
    """The end of the ``cwd`` option whose placeholders are filled in."""
    shell_calls: tuple[ToolCall, ...] = ()
    """Where its shell code uses conda, mamba, modules or ``PYTHONPATH``."""
    ulimits: Ulimits | None = None
    """The submitter's limits, as the drop claims them."""
    checkout: str = ""
    """The top folder of the git checkout that it was submitted from."""
    script_in_project: str = ""
    """The real path of the script, if the job runs the one in its snapshot."""
    interactive: str = ""
    """For a job of ``spoolctl run``, one of ``protocol.INTERACTIVE``."""
    slurm: SlurmJob = SlurmJob()  # noqa: RUF009

    @property
    def command(self) -> JobCommand:
        return JobCommand(self.options, self.script, self.cwd_pattern)

    def words(self) -> list[str]:
        """The command as it is run, or a script's arguments. A task's placeholders are not filled in yet."""
        return self.command.words()

    def to_json(self) -> dict[str, Any]:
        """The spec as the ledger stores it, without the environment, the URLs and the lines, which are stored apart."""
        options = self.options._replace(notify=()).spelled()
        apart = {"environment": bool(self.environment), "lines": None}
        return vars(self) | {"options": options, "slurm": self.slurm.to_json()} | apart

    @classmethod
    def from_json(
        cls, data: Mapping[str, Any], environment: Environment | None, urls: tuple[str, ...] = ()
    ) -> "JobSpec":
        options = parse_options(data["options"])._replace(notify=urls)
        script, interpreter = tuple(data["script"]), tuple(data["script_interpreter"])
        python, umask, is_for_slurm = data["python"], data["umask"], data["is_for_slurm"]
        return cls(
            *(options, script, interpreter, python, umask, environment, is_for_slurm),
            obstacle=data["obstacle"],
            cwd_pattern=data.get("cwd_pattern", ""),  # 0.1.0 filled nothing in
            shell_calls=calls_from_json(data.get("shell_calls", ())),
            ulimits=Ulimits(*limits) if (limits := data.get("ulimits")) else None,
            checkout=data.get("checkout", ""),
            script_in_project=data.get("script_in_project", ""),
            interactive=data.get("interactive", ""),
            slurm=SlurmJob.of(data.get("slurm")),
        )
