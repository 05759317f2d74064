"""A shared spool with real, unprivileged uids.

Their accounts exist only in the daemon's mount namespace, so the machine's own are never touched.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

from harness import REPOSITORY, Spool, write

UIDS = {"alice": 61001, "bob": 61002, "carol": 61003, "dave": 61004}
GROUPS = {"lab": (62001, ["alice", "bob"]), "wardens": (62002, ["carol"])}

_FOR_DEVELOPERS = ("*mypy*", "parsl*", "hypothesis*", "pip*", "setuptools*", "*zmq*", "ruff*", "grimp*", "*.pth")
_FOR_DEVELOPERS += ("playwright*", "graph_objs", "labextension")  # the last two are most of Plotly, and are not used


def identity(name):
    groups = [gid for gid, members in GROUPS.values() if name in members]
    return {"user": UIDS[name], "group": UIDS[name], "extra_groups": groups}


@contextlib.contextmanager
def public_folder():
    with tempfile.TemporaryDirectory(prefix="spooler-", dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def users_can_run(python):
    with contextlib.suppress(OSError):
        return not subprocess.run([python, "-c", "import ctypes, sqlite3, venv"], **identity("alice")).returncode


@contextlib.contextmanager
def public_base(python, version):
    """An interpreter that every user can run: the one behind ``python``, or else the system's of that version.

    One from conda works from any folder, so it is copied, and a test may change the copy.
    """
    base = Path(os.path.realpath(python))
    if (base.parent.parent / "conda-meta").is_dir():
        with public_folder() as folder:
            parts = [base.parent.parent / name for name in ("bin", "lib", "conda-meta")]
            subprocess.run(["cp", "-a", *parts, folder], check=True)
            subprocess.run(["chmod", "-R", "go+rX", folder], check=True)
            yield folder / "bin" / base.name
    elif users_can_run(base):
        yield base
    elif users_can_run(f"/usr/bin/{version}"):
        yield Path("/usr/bin", version)
    else:
        pytest.skip(f"needs a {version} that other users can run")


@contextlib.contextmanager
def public_python():
    """A copy of this installation that every user can run, which one under root's home is not."""
    if os.geteuid() or subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs root, for real uids and a mount namespace")
    version = f"python3.{sys.version_info[1]}"
    with public_base(sys.executable, version) as base, public_folder() as folder:
        subprocess.run([base, "-m", "venv", "--without-pip", folder], check=True, umask=0o022)
        packages = folder / "lib" / version / "site-packages"
        ignore = shutil.ignore_patterns(*_FOR_DEVELOPERS)
        shutil.copytree(sysconfig.get_path("purelib"), packages, ignore=ignore, dirs_exist_ok=True)
        if (REPOSITORY / "spooler").exists():  # the guest of the system tests has only the installed wheel
            shutil.copytree(REPOSITORY / "spooler", packages / "spooler", dirs_exist_ok=True)
            shutil.copytree(REPOSITORY / "systemd", packages / "spooler/systemd", dirs_exist_ok=True)
        write(folder / "bin/spoolctl", f"#!{folder}/bin/python\nfrom spooler.cli import main\nraise SystemExit(main())")
        subprocess.run(["chmod", "-R", "u=rwX,go=rX", folder], check=True)
        (folder / "bin/spoolctl").chmod(0o755)
        yield folder / "bin/python"


@contextlib.contextmanager
def shared_spool(python):
    with public_folder() as folder:
        spool = SharedSpool(folder, python).configure()
        try:
            yield spool
        finally:
            spool.close()


class SharedSpool(Spool):
    """As root sees it."""

    def __init__(self, folder, python):
        super().__init__(folder / "spool", folder)
        self.python = python
        self.spoolctl = str(python.with_name("spoolctl"))
        self.mounts = ""
        for name, uid in UIDS.items():
            (folder / name).mkdir(0o700)
            os.chown(folder / name, uid, uid)
        self.set_accounts(UIDS, GROUPS)

    def set_accounts(self, uids, groups):
        users = [f"{name}:x:{uid}:{uid}::{self.scratch / name}:/bin/sh\n" for name, uid in {"root": 0, **uids}.items()]
        (self.scratch / "passwd").write_text("".join(users))
        lines = (f"{name}:x:{gid}:{','.join(members)}\n" for name, (gid, members) in groups.items())
        (self.scratch / "group").write_text("".join(lines))

    def configure(self, top="", **rest):
        return super().configure(top=f'shared = true\nadmin_group = "wardens"\n{top}', **rest)

    def in_namespace(self, *command):
        accounts = f"mount --bind {self.scratch}/passwd /etc/passwd; mount --bind {self.scratch}/group /etc/group"
        return ["unshare", "--mount", "sh", "-c", f'set -e; {accounts}\n{self.mounts}\nexec "$@"', "sh", *command]

    def start(self, **popen):
        return super().start(self.in_namespace(self.python, "-I", "-m", "spooler.daemon"), **popen)

    def user(self, name):
        return Member(self, name)


class Member(Spool):
    """As one user sees it."""

    def __init__(self, spool, name):
        vars(self).update(vars(spool))
        self.lab, self.name, self.uid = spool, name, UIDS[name]
        self.home = self.scratch = spool.scratch / name
        self.env = {"PATH": "/usr/bin:/bin", "HOME": str(self.home), "SPOOL_DIR": str(self.root)}
        self.boxes = self.layout.boxes_of(name)
        self.inbox, self.outbox = self.boxes.inbox, self.boxes.outbox

    @contextlib.contextmanager
    def acting(self):
        if os.geteuid():
            yield
            return
        groups = os.getgroups()
        os.setgroups(identity(self.name)["extra_groups"])
        os.setegid(self.uid)
        os.seteuid(self.uid)
        try:
            yield
        finally:
            os.seteuid(0)
            os.setegid(0)
            os.setgroups(groups)

    def ask(self, what, **fields):
        with self.acting():
            return super().ask(what, **fields)

    def drop(self, name, content):
        self.ask("enrol")
        with self.acting():
            return super().drop(name, content)

    def ctl(self, *words, **run):
        return super().ctl(*words, **identity(self.name), **run)

    def shell(self, line):
        return subprocess.run(line, shell=True, cwd=self.home, capture_output=True, text=True, **identity(self.name))
