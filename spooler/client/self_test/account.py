"""Chooses the account whose jobs the self-test runs, since nothing runs as root on a shared spool."""

import os
import pwd
import sys

from spooler.client.spool_client import SpoolClient
from spooler.model import api
from spooler.model.errors import SpoolError

_KEPT_VARIABLES = ("PATH", "LD_LIBRARY_PATH")
_WAY_OUT = "run the self-test as an ordinary user: sudo -u NAME spoolctl doctor --self-test"


def give_up_root(client: SpoolClient) -> None:
    """On a shared spool, turns root's process into one of the user who called sudo, or else of ``nobody``.

    Root's environment may hold secrets, which that user could read in the jobs, so nearly all of it is dropped too.
    """
    if os.geteuid() != 0 or not client.is_shared:
        return
    client.send(api.Ping())  # root can start the daemon, and is told so
    name, uid, gid = _ordinary_account()
    kept = {variable: os.environ[variable] for variable in _KEPT_VARIABLES if variable in os.environ}
    os.environ.clear()
    os.environ.update(kept)
    os.chdir("/")
    os.initgroups(name, gid)
    os.setgid(gid)
    os.setuid(uid)
    cannot = f"nothing runs as root on a shared spool, and {name} cannot stand in"
    if not os.access(sys.executable, os.X_OK) or not os.access(__file__, os.R_OK):
        raise SpoolError(f"{cannot}, since this spoolctl is installed where they cannot read it; {_WAY_OUT}")
    try:
        client.send(api.Enrol())
    except SpoolError as error:
        raise SpoolError(f"{cannot}: {error}; {_WAY_OUT}") from None
    client.warn(f"nothing runs as root on a shared spool, so the jobs run as {name}")


def _ordinary_account() -> tuple[str, int, int]:
    """Returns a name, a uid and a gid."""
    name, uid, gid = (os.environ.get(f"SUDO_{part}", "") for part in ("USER", "UID", "GID"))
    if name and uid.isdecimal() and gid.isdecimal() and int(uid) != 0:
        return name, int(uid), int(gid)
    try:
        nobody = pwd.getpwnam("nobody")
    except KeyError:
        raise SpoolError(f"nothing runs as root on a shared spool; {_WAY_OUT}") from None
    return nobody.pw_name, nobody.pw_uid, nobody.pw_gid
