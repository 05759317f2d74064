"""A daemon that pre-empts a job when a test asks it to, whatever the scheduler would choose.

A test asks by making the file ``preempt-JOB`` in the spool. The daemon removes it once it has given the order.
"""

import asyncio
import sys
from pathlib import Path

from spooler.daemon.__main__ import main
from spooler.daemon.running.dispatcher import Dispatcher
from spooler.model.target import Key

COMMAND = sys.executable, __file__
FOR_JOB = Key(999)


async def _run_and_obey(dispatcher, run=Dispatcher.run):
    async def obey():
        while True:
            for request in Path(sys.argv[1]).glob("preempt-*"):
                dispatcher.attempts[Key.of(request.name.partition("-")[2])].preempt(FOR_JOB)
                request.unlink()
            await asyncio.sleep(0.01)

    await asyncio.gather(run(dispatcher), obey())


if __name__ == "__main__":
    Dispatcher.run = _run_and_obey
    sys.exit(main(sys.argv[1], detach=False))
