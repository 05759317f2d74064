"""Connects the ranks of a step to their files, or to srun's own streams.

A rank that has a file to itself gets that file. Where several share one, or lines get a label, srun copies whole lines
from pipes. The copying runs in threads, so that a reader or a disk that stalls keeps no signal from the ranks.
"""

import contextlib
import os
import re
import selectors
import stat
import tempfile
import threading
from collections import Counter
from collections.abc import Mapping, Sequence

from spooler.cli.interactive.copying import write_all
from spooler.model.errors import SpoolError, quote
from spooler.model.sbatch_files import NO_TASK
from spooler.slurm.step.ranks import Rank

_READ_SIZE = _LONGEST_LINE = 64 << 10
_MOST_READS_AT_END = 32  # a process that a rank left behind may write for ever
_MOST_DIGITS = 10


class _Lines:
    """One rank's output on its way to a file."""

    def __init__(self, target: int, label: bytes, is_buffered: bool) -> None:
        self._target, self._label, self._is_buffered = target, label, is_buffered
        self._held = b""
        self._is_at_start = True

    def add(self, data: bytes) -> None:
        """Writes what is complete. A carriage return ends a line too, or a progress bar would not show."""
        data = self._held + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if not self._is_buffered or len(data) - end > _LONGEST_LINE:
            end = len(data)
        self._held = data[end:]
        self._write(data[:end])

    def end(self) -> None:
        is_open = bool(self._held) or not self._is_at_start
        self._write(self._held + b"\n" * bool(self._label and is_open))

    def _write(self, data: bytes) -> None:
        if data:
            start, self._is_at_start = self._label * self._is_at_start, data.endswith(b"\n")
            write_all(self._target, start + data[:-1].replace(b"\n", b"\n" + self._label) + data[-1:])


class Streams:
    """The stdin, stdout and stderr of every rank. Call ``start`` once they run, and ``finish`` once they have ended."""

    def __init__(self, flags: Mapping[str, str], ranks: Sequence[Rank], directory: str) -> None:
        self.error: OSError | None = None
        """Why some output could not be written, other than that its reader has gone."""
        self._flags, self._ranks, self._directory = flags, ranks, directory
        self._opened: dict[str, int] = {}
        self._ranks_ends: list[int] = []
        self._fed: list[int] = []
        self._selector = selectors.DefaultSelector()
        self._woken, self._wake = os.pipe()
        self._copier = threading.Thread(target=self._copy_output, daemon=True)
        inputs = self._inputs()
        self.of_rank = [(stdin, *outputs) for stdin, outputs in zip(inputs, self._outputs(), strict=True)]

    def _path(self, flag: str, rank: Rank) -> str:
        """Returns a rank's file for ``output``, ``error`` or ``input``, or "" for the stream of srun."""
        pattern = self._flags.get(flag, "")
        if pattern.isdecimal():  # the one rank that is connected
            return "" if int(pattern) == rank.number else os.devnull
        if pattern.lower() in ("", "all", "-", "none"):
            return os.devnull if pattern.lower() == "none" else ""
        # Slurm opens a file of one task or node where that runs, and any other where srun does.
        return os.path.join(self._directory if re.search(r"%[0-9]*[tnN]", pattern) else ".", _filled(pattern, rank.env))

    def _open(self, path: str, mode: int, stream: str) -> int:
        try:
            if stream != "stdin":
                os.makedirs(os.path.dirname(path), exist_ok=True)
            return os.open(path, mode, 0o666)
        except OSError as error:
            raise SpoolError(f"Could not open {stream} file {quote(path)}: {error.strerror}") from None

    def _outputs(self) -> list[tuple[int, int]]:
        flags, ranks = self._flags, self._ranks
        stdouts = [self._output_file(self._path("output", rank), 1) for rank in ranks]
        if "error" not in flags and "output" in flags:
            stderrs = [2 if file == 1 else file for file in stdouts]
        else:
            stderrs = [self._output_file(self._path("error", rank), 2) for rank in ranks]
        users = Counter(file for pair in zip(stdouts, stderrs, strict=True) for file in set(pair))
        found = []
        for rank, stdout, stderr in zip(ranks, stdouts, stderrs, strict=True):
            is_one_file = os.path.sameopenfile(stdout, stderr)  # one pipe keeps the order of the two
            out = self._through_srun(stdout, rank, users[stdout] > 1)
            found.append((out, out if is_one_file else self._through_srun(stderr, rank, users[stderr] > 1)))
        return found

    def _output_file(self, path: str, own: int) -> int:
        if path and path not in self._opened:
            mode = self._flags.get("open-mode") or "truncate"
            if mode[0].lower() not in "at":
                raise SpoolError(f"--open-mode {quote(mode)} is neither append nor truncate")
            how = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (os.O_TRUNC if mode[0].lower() == "t" else 0)
            self._opened[path] = self._open(path, how, "stdout" if own == 1 else "stderr")
        return self._opened[path] if path else own

    def _through_srun(self, file: int, rank: Rank, is_shared: bool) -> int:
        """Returns what a rank is to write to: the file itself, or a pipe that srun copies to it."""
        is_buffered, width = "unbuffered" not in self._flags, len(str(len(self._ranks) - 1))
        label = b"%*d: " % (width, rank.number) if "label" in self._flags else b""
        if not label and not (is_shared and is_buffered):
            return file
        source, end = os.pipe()
        self._selector.register(source, selectors.EVENT_READ, _Lines(file, label, is_buffered))
        self._ranks_ends.append(end)
        return end

    def _inputs(self) -> list[int]:
        paths = [self._path("input", rank) for rank in self._ranks]
        found = []
        for path in paths:
            if path:
                end = self._open(path, os.O_RDONLY, "stdin")
            elif paths.count("") == 1 or os.path.samestat(os.fstat(0), os.stat(os.devnull)):
                end = os.dup(0)
            elif stat.S_ISREG(os.fstat(0).st_mode) and os.access("/proc/self/fd/0", os.R_OK):
                end = os.open("/proc/self/fd/0", os.O_RDONLY)  # with a position of its own
                os.lseek(end, os.lseek(0, 0, os.SEEK_CUR), os.SEEK_SET)
            else:
                end, fed = os.pipe()
                self._fed.append(fed)
            found.append(end)
        self._ranks_ends += found
        return found

    def start(self) -> None:
        for end in self._ranks_ends:
            os.close(end)
        self._copier.start()
        if self._fed:
            threading.Thread(target=self._copy_input, daemon=True).start()

    def finish(self) -> None:
        os.write(self._wake, b"\0")
        self._copier.join()

    def _copy_output(self) -> None:
        selector, reads_left = self._selector, _MOST_READS_AT_END
        selector.register(self._woken, selectors.EVENT_READ)
        while reads_left and (ready := [key for key, _ in selector.select()]) != [selector.get_key(self._woken)]:
            for key in ready:
                if key.fd == self._woken:
                    reads_left -= 1
                else:
                    self._pass_on(key, os.read(key.fd, _READ_SIZE))
        selector.unregister(self._woken)
        for key in list(selector.get_map().values()):
            self._pass_on(key, b"")

    def _pass_on(self, key: selectors.SelectorKey, data: bytes) -> None:
        """Without data the pipe is closed. So it is if the write fails, which the rank then meets as a broken pipe."""
        try:
            if data:
                key.data.add(data)
                return
            key.data.end()
        except OSError as error:
            self.error = self.error if isinstance(error, BrokenPipeError) else error
        self._selector.unregister(key.fd)
        os.close(key.fd)

    def _copy_input(self) -> None:
        try:
            _broadcast(self._fed)
        except OSError as error:
            self.error = error
            for pipe in self._fed:
                os.close(pipe)


def _broadcast(pipes: list[int]) -> None:
    """Gives each pipe all of stdin, and takes it off the list once that is done.

    A rank may never read, so what the fastest has had is kept in a file for the others.
    """
    sent, size, has_ended = dict.fromkeys(pipes, 0), 0, False
    for pipe in pipes:
        os.set_blocking(pipe, False)
    with tempfile.TemporaryFile(buffering=0) as kept:
        while pipes:
            with selectors.PollSelector() as selector:
                for pipe in pipes:
                    if sent[pipe] < size:
                        selector.register(pipe, selectors.EVENT_WRITE)
                if not has_ended and any(sent[pipe] == size for pipe in pipes):
                    selector.register(0, selectors.EVENT_READ)
                ready = [key.fd for key, _ in selector.select()]
            broken = []
            for file in ready:
                with contextlib.suppress(BlockingIOError):
                    if file == 0:
                        write_all(kept.fileno(), data := _read_stdin())
                        size, has_ended = size + len(data), not data
                        continue
                    try:
                        sent[file] += os.write(file, os.pread(kept.fileno(), _READ_SIZE, sent[file]))
                    except BrokenPipeError:
                        broken.append(file)
            for pipe in [pipe for pipe in pipes if pipe in broken or (has_ended and sent[pipe] == size)]:
                pipes.remove(pipe)
                os.close(pipe)


def _read_stdin() -> bytes:
    try:
        return os.read(0, _READ_SIZE)
    except BlockingIOError:
        raise
    except OSError:  # a terminal that has hung up, or whose foreground this is not
        return b""


def _filled(pattern: str, env: Mapping[str, str]) -> str:
    """Fills in ``%j``, ``%t`` and the like from a rank's variables."""
    if "\\" in pattern:  # which turns Slurm's replacements off
        return pattern.replace("\\", "")
    job, step = env["SLURM_JOB_ID"], env["SLURM_STEP_ID"]
    numbers = {"j": job, "s": step, "t": env["SLURM_PROCID"], "n": "0"}
    numbers |= {"A": env.get("SLURM_ARRAY_JOB_ID", job), "a": env.get("SLURM_ARRAY_TASK_ID", str(NO_TASK))}
    texts = {"%": "%", "N": env["SLURM_STEP_NODELIST"], "x": env.get("SLURM_JOB_NAME", "")}
    texts["u"] = env.get("SLURM_JOB_USER", env.get("USER", ""))

    def replacement(match: re.Match[str]) -> str:
        width, letter = min(int(match[1][:9] or 0), _MOST_DIGITS), match[2]
        if letter == "J":
            return f"{job.zfill(width)}.{step}"
        return numbers[letter].zfill(width) if letter in numbers else texts.get(letter, match[0])

    return re.sub(r"%([0-9]*)(.)", replacement, pattern)
