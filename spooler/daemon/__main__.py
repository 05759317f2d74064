"""The daemon's entry point, ``python -m spooler.daemon SPOOL [--detach]``.

``spoolctl daemon`` and ``spoolctl start`` both run it.
"""

import asyncio
import logging
import os
import signal
import sys
from pathlib import Path

from spooler import __version__
from spooler.model import daemon_python
from spooler.model.errors import SpoolError, explain
from spooler.model.layout import Layout

if daemon_python.is_new_enough():  # an older Python cannot even import these
    import webencodings  # noqa: F401  (now, and not while a drop is read with its owner's rights)

    from spooler.daemon.logs import Logs
    from spooler.daemon.service import Service

log = logging.getLogger("spooler")


def main(spool: str, detach: bool) -> int:
    if not daemon_python.is_new_enough():
        print(daemon_python.refusal(False, "--spool", spool, "start"), file=sys.stderr)
        return 1
    signal.signal(signal.SIGHUP, lambda *_: None)  # until the event loop installs its own handler
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if detach and os.fork():
        return 0  # so that whoever started us has no child to reap
    os.chdir("/")
    layout = Layout(Path(spool))
    logs = Logs(layout, echo=not detach)
    log.info("Spooler %s starting on %s, pid %d", __version__, spool, os.getpid())
    try:
        asyncio.run(Service(layout, logs).run(on_ready=_detach_stderr if detach else lambda: None))
    except (SpoolError, OSError) as error:
        logs.fatal(explain(error))
        return 1
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        log.exception("the daemon stops on an error of its own; jobs go on")
        logs.fatal(f"internal error: {error!r}")
        return 1
    return 0


def _detach_stderr() -> None:
    """Points stderr at /dev/null. Whoever started us reads it to its end, and takes silence for success."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], detach=sys.argv[2:] == ["--detach"]))
