"""Lists the machine's GPUs by asking the helper process in ``nvml.py``."""

import asyncio
import contextlib
import ctypes
import json
import sys
from dataclasses import dataclass

from spooler.model.errors import SpoolError, explain

_TIMEOUT = 30.0


@dataclass(frozen=True)
class Card:
    """One physical GPU, and its state when NVML was last asked."""

    index: int
    name: str = "GPU"
    uuid: str = ""
    mem: int | None = None
    minor: int | None = None
    """The N of its /dev/nvidiaN."""
    processes: tuple[tuple[int, int], ...] = ()
    """The pid and the bytes of GPU memory of each process that computes on it."""
    trouble: str | None = None
    """Why the card is out of service, if it is."""
    holder: str | None = None
    """Who is using the card without having been given it, if anyone is."""
    used: int | None = None
    busy: int | None = None
    """The percentage of NVML's last sample period in which the card was computing."""
    pause: str | None = None
    """The reason for which an admin has paused the card, which may be empty. None if nobody has."""


class NoNvml(SpoolError):
    """NVML is not installed, has failed or does not answer."""


class Nvml:
    """The daemon's connection to the NVML helper process, which it starts when it is first needed."""

    def __init__(self) -> None:
        self._process: asyncio.subprocess.Process | None = None

    async def cards(self) -> list[Card]:
        if not self._process and not _has_library():
            raise NoNvml("NVIDIA's driver is not installed")
        try:
            async with asyncio.timeout(_TIMEOUT):
                answer = json.loads(await self._ask())
        except TimeoutError:
            answer = {"error": f"NVML gave no answer in {_TIMEOUT:g}s"}
        except OSError as error:
            answer = {"error": f"cannot ask NVML: {explain(error)}"}
        except ValueError:
            answer = {"error": "NVML crashed"}
        if "error" in answer:
            await self.close()
            raise NoNvml(answer["error"])
        return [Card(**card | {"processes": tuple(map(tuple, card.get("processes", ())))}) for card in answer["cards"]]

    async def _ask(self) -> bytes:
        if not self._process:
            pipe, command = asyncio.subprocess.PIPE, (sys.executable, "-P", "-m", "spooler.host.nvml")
            self._process = await asyncio.create_subprocess_exec(
                *command,
                stdin=pipe,
                stdout=pipe,
                stderr=asyncio.subprocess.DEVNULL,
                start_new_session=True,
                limit=1 << 22,
            )
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(b"\n")
        return await self._process.stdout.readline()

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


def _has_library() -> bool:
    """Tells whether NVML's library is installed, so that a machine with no GPUs need not start the helper process."""
    try:
        library = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    ctypes.CDLL(None).dlclose(ctypes.c_void_p(library._handle))
    return True
