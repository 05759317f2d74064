"""Lists the machine's GPUs by asking the helper process in ``nvml.py``."""

import asyncio
import contextlib
import ctypes
import functools
import json
import math
import signal
import sys
from dataclasses import dataclass, fields
from typing import Any

from spooler.model.errors import SpoolError, explain

_TIMEOUT = 30.0
_G = 1 << 30
_ECC_PART = 1 / 16
_LARGEST_WITH_GDDR = 48 * _G


@dataclass(frozen=True)
class Card:
    """One physical GPU, and its state when NVML was last asked."""

    index: int
    name: str = "GPU"
    uuid: str = ""
    mem: int | None = None
    """The bytes that it really has, which are a little fewer than its ``size``."""
    minor: int | None = None
    """The N of its /dev/nvidiaN."""
    processes: tuple[tuple[int, int], ...] = ()
    """The pid and the bytes of GPU memory of each process that computes on it. The bytes are 0 if they are unknown."""
    graphics: tuple[tuple[int, int], ...] = ()
    """The same for the processes that render."""
    mps_clients: tuple[tuple[int, int], ...] = ()
    """The same for those that compute through an MPS server, as far as the driver lists them."""
    loads: tuple[tuple[int, float], ...] | None = None
    """The pid and the percentage of each process that has kept it busy lately. None if the driver does not tell."""
    trouble: str | None = None
    """Why the card is out of service, if it is."""
    holder: str | None = None
    """Who is using the card without having been given it, if anyone is."""
    outside_mem: int = 0
    """The bytes that are used by processes which were not given it."""
    used: int | None = None
    busy: int | None = None
    """The percentage of NVML's last sample period in which the card was computing."""
    pause: str | None = None
    """The reason for which an admin has paused the card, which may be empty. None if nobody has."""
    size_setting: int | None = None
    """What ``capacity.gpu_mem`` says, for a card that has no ``mem``."""

    @property
    def size(self) -> int:
        """The memory that jobs can book on it, which is its nominal size. It is 0 if that is unknown."""
        return nominal_size(self.mem) if self.mem else self.size_setting or 0


@functools.lru_cache(maxsize=64)
def nominal_size(mem: int) -> int:
    """The size that a card is sold with, from what NVML reports.

    Every card keeps a little for itself, so that 24G shows as 24,564M. One with GDDR memory and ECC also gives up a
    sixteenth, so that 24G shows as 23,028M.
    """
    sold_as = math.ceil(mem / (8 * _G)) * 8 * _G
    has_ecc = sold_as <= _LARGEST_WITH_GDDR and 0.98 <= mem / (sold_as * (1 - _ECC_PART)) <= 1
    return sold_as if has_ecc else math.ceil(mem / _G) * _G


class NoNvml(SpoolError):
    """NVML has failed or does not answer."""


class NoDriver(NoNvml):
    """NVML is not installed."""


class Nvml:
    """The daemon's connection to the NVML helper process, which it starts when it is first needed."""

    def __init__(self) -> None:
        self._process: asyncio.subprocess.Process | None = None

    async def cards(self) -> list[Card]:
        if not self._process and not _has_library():
            raise NoDriver("NVIDIA's driver is not installed")
        try:
            async with asyncio.timeout(_TIMEOUT):
                answer = await self._ask()
        except TimeoutError:
            answer = {"error": f"NVML gave no answer in {_TIMEOUT:g}s"}
        except (OSError, ValueError) as error:
            answer = {"error": f"cannot ask NVML: {explain(error)}"}
        if "error" in answer:
            await self.close()
            raise NoNvml(answer["error"])
        return list(map(_card_from, answer["cards"]))

    async def _ask(self) -> Any:
        if not self._process:
            pipe, command = asyncio.subprocess.PIPE, (sys.executable, "-P", "-m", "spooler.host.nvml")
            self._process = await asyncio.create_subprocess_exec(
                *command,
                stdin=pipe,
                stdout=pipe,
                stderr=asyncio.subprocess.STDOUT,
                start_new_session=True,
                limit=1 << 22,
            )
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(b"cards\n")
        last_words = ""  # of a traceback, or of the library itself
        while line := await self._process.stdout.readline():
            if line.startswith(b'{"'):
                return json.loads(line)
            last_words = line.decode(errors="replace").strip()[:300] or last_words
        code = await self._process.wait()
        how = f"died ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
        return {"error": f"the process that asks NVML {how}" + (last_words and f": {last_words}")}

    async def close(self) -> None:
        """Ends the helper process, which releases the driver. The next request starts a new one."""
        process, self._process = self._process, None
        if process and process.stdin:
            process.stdin.close()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), 2)
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    process.kill()


def _card_from(data: dict[str, Any]) -> Card:
    """Passes over keys that it does not know, since the helper is that of a later release after an upgrade."""
    known: dict[str, Any] = {field.name: data[field.name] for field in fields(Card) if field.name in data}
    known |= {name: tuple(map(tuple, pairs)) for name, pairs in known.items() if isinstance(pairs, list)}
    return Card(**known)


def _has_library() -> bool:
    """Tells whether NVML's library is installed, so that a machine with no GPUs need not start the helper process."""
    try:
        library = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    ctypes.CDLL(None).dlclose(ctypes.c_void_p(library._handle))
    return True
