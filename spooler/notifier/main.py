"""The notifier's entry point. It runs under the daemon's Python, as a job's owner, and takes on the job's environment.

Its request comes on stdin, so that no URL and no variable shows in ``ps``.
"""

import json
import os
import signal
import sys
import time

from spooler.model.notification import NotifierRequest, record

_NICE = 10


def main() -> None:
    request = NotifierRequest(*json.load(sys.stdin))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.environ.clear()
    os.environ.update(request.env)
    time.tzset()
    os.umask(request.umask)
    try:
        if request.command:
            from spooler.notifier.on_end import run

            os.nice(_NICE)
            record(ended=run(request))
        else:
            from spooler.notifier.send import send

            signal.alarm(round(request.seconds))
            send(request)
    except ModuleNotFoundError as error:
        record(ended=f"the daemon's Python lacks {error.name}")
    except Exception as error:  # its text might quote a URL
        record(ended=f"met an error of the type {type(error).__name__}")
    os._exit(0)  # a thread may still wait for a server or a filesystem
