"""Joins the ranks of an MPI program to one another, or else keeps them from running as lone copies.

The ranks find each other through a server in ``mpirun``, of which they learn from a few variables. So srun has the
user's ``mpirun`` start one **placeholder** for each rank, which hands over those variables and stays until the step has
ended. The real ranks remain srun's children, with their own files, cores and cards.
"""

import contextlib
import os
import re
import select
import signal
import socket
import sys
from collections.abc import Mapping, Sequence

from spooler.executor.system import abstract_sockets, launcher_socket, procfs, step_mark
from spooler.model.errors import SpoolError, quote
from spooler.slurm.console import warn
from spooler.slurm.step.ranks import Rank
from spooler.slurm.step.request import Job
from spooler.slurm.step.supervisor import Program, find_program

HINT = "for an MPI program, put its mpirun on PATH and write srun --mpi=pmix"
_MOST_READ = 4 << 20  # the names of a program's libraries are near its start
_MPIRUNS = "mpirun", "mpiexec"
_IMPORTS_MPI = re.compile(rb"^(from|import) mpi4py\b", re.MULTILINE)
_ENDS_WITHIN = 5.0
_PLACEHOLDER = """
import json, os, socket, sys
srun = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
srun.connect("\\0" + sys.argv[1])
env = {name: value for name, value in os.environ.items() if "MPI" in name or name.startswith(tuple(sys.argv[2:]))}
socket.send_fds(srun, [json.dumps({"kind": "rank", "env": env}).encode()], [int(env.get("PMI_FD", 0))])
srun.recv(1)
"""
_PREFIXES = "PMI", "PRTE_", "OPAL_", "HYDRA_"


def mpirun_for(flags: Mapping[str, str], job: Job, program: Program, ranks: int) -> str | None:
    """Returns the ``mpirun`` that is to join the ranks, if ``--mpi`` or the program itself calls for one."""
    kind, name = flags.get("mpi", ""), program.argv[0]
    if kind not in ("", "none") and not kind.startswith("pmi"):
        raise SpoolError(f"--mpi {quote(kind)} is none of pmix, pmi2 and none")
    if kind == "none" or (ranks == 1 and not job.is_from_sbatch) or os.path.basename(name) in _MPIRUNS:
        return None
    text = _start_of(find_program(name, program.path), program)
    is_linked = text.startswith(b"\x7fELF") and b"\0libmpi" in text
    if os.path.basename(name).startswith("python"):
        text = _start_of(next((word for word in program.argv[1:] if not word.startswith("-")), ""), program)
    if not (kind or is_linked or (not text.startswith(b"\x7fELF") and _IMPORTS_MPI.search(text))):
        return None
    if found := next((path for each in _MPIRUNS if "/" in (path := find_program(each, program.path))), None):
        return found
    if ranks > 1 and is_linked:
        raise SpoolError(f"{name} is an MPI program, and there is no mpirun on PATH to join its ranks")
    if ranks > 1:
        warn("there is no mpirun on PATH, so the ranks cannot use MPI")
    return None


def _start_of(name: str, program: Program) -> bytes:
    with contextlib.suppress(OSError):
        if os.path.isfile(path := os.path.join(program.directory, name)):
            with open(path, "rb") as file:
                return file.read(_MOST_READ)
    return b""


class Mpirun:
    """One ``mpirun`` with its placeholders. It runs beneath a marked process, so that no one takes it for a rank."""

    def __init__(self, path: str, job: Job, count: int) -> None:
        self._count = count
        self._placeholders: list[socket.socket] = []
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(f"\0{(name := abstract_sockets.new_name('spooler-mpi-'))}")
        self._listener.listen(count)
        argv = [path, "-n", str(count), sys.executable, "-ISc", _PLACEHOLDER, name, *_PREFIXES]
        env = {name: value for name, value in job.env.items() if not name.startswith("SLURM")}  # or it would call srun
        self._ended, running = os.pipe()
        self._keeper = os.fork()
        if not self._keeper:
            try:
                self._listener.close()
                self._keep(argv, env)
            finally:
                os._exit(0)
        os.close(running)

    @staticmethod
    def _keep(argv: list[str], env: Mapping[str, str]) -> None:
        os.setpgid(0, 0)
        step_mark.mark(step_mark.HELPER)
        streams = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0), (os.POSIX_SPAWN_DUP2, 2, 1)]
        os.waitpid(os.posix_spawn(argv[0], argv, env, file_actions=streams), 0)

    def joined(self, ranks: Sequence[Rank]) -> list[Rank]:
        """Returns the ranks with what their placeholders were given."""
        found: dict[int, Rank] = {}
        while len(found) < self._count:
            if self._ended in select.select([self._listener.fileno(), self._ended], [], [])[0]:
                raise SpoolError("mpirun has ended before it could join the ranks; --mpi=none goes without it")
            placeholder = self._listener.accept()[0]
            if not abstract_sockets.is_same_user(placeholder) or not (message := launcher_socket.receive(placeholder)):
                placeholder.close()
                continue
            self._placeholders.append(placeholder)
            env = message.fields["env"]
            number = int(env.get("PMI_RANK") or env.get("PMIX_RANK") or env.get("OMPI_COMM_WORLD_RANK") or -1)
            if number in found or number not in range(self._count):
                raise SpoolError("this mpirun does not number its ranks as Open MPI and MPICH do; call it without srun")
            rank = ranks[number]
            found[number] = rank._replace(env=rank.env | env, pmi=message.files[0] if "PMI_FD" in env else None)
        self._listener.close()
        return [found[number] for number in range(self._count)]

    def close(self) -> None:
        for placeholder in self._placeholders:
            placeholder.close()
        if not select.select([self._ended], [], [], _ENDS_WITHIN)[0]:
            procfs.send(procfs.descendants(self._keeper), signal.SIGKILL)


class Tripwire:
    """Makes MPICH and its relatives fail in ``MPI_Init``, where each rank would take itself for the only one.

    The ranks are given a socket as their server's, which takes what they write and has nothing to read. Open MPI needs
    none of this, since it fails or warns by itself where it finds the variables of srun.
    """

    def __init__(self) -> None:
        self._ours, self.theirs = socket.socketpair()
        self._ours.shutdown(socket.SHUT_WR)

    def was_touched(self) -> bool:
        return bool(select.select([self._ours], [], [], 0)[0])
