"""The guest's two disks: Debian, which is built once, and /opt, which is made from the working tree at every run.

Run as a program, it says what the host lacks, or else builds what can be cached.
"""

import contextlib
import fcntl
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
CACHE = REPOSITORY / "build" / "guest"
TREE = CACHE / "tree"
KERNEL, INITRD, DEBIAN = CACHE / "vmlinuz", CACHE / "initrd.img", CACHE / "debian.img"

SUITE, PYTHON = "bookworm", "3.11"
PACKAGES = (
    "linux-image-cloud-amd64 systemd systemd-sysv udev dbus dbus-user-session libpam-systemd polkitd"
    " e2fsprogs procps sudo python3 python3-venv"
)
TEST_TOOLS = ["hypothesis", "pytest", "pytest-timeout", "pytest-xdist"]
SOURCES = ("tests", "benchmarks", "spool", "pyproject.toml")
HOST_PACKAGES = {
    "qemu-system-x86_64": "qemu-system-x86",
    "mmdebstrap": "mmdebstrap",
    "mke2fs": "e2fsprogs",
    "setpriv": "util-linux",
    "git": "git",
}

SET_UP = """
for user in alice bob admin; do useradd --create-home --shell /bin/bash $user; done
echo 'admin ALL=(ALL:ALL) NOPASSWD: ALL' > /etc/sudoers.d/admin
echo guest > /etc/hostname
echo '127.0.0.1 localhost guest' > /etc/hosts
: > /etc/resolv.conf
echo LANG=C.UTF-8 > /etc/default/locale
printf '%s\\n' '/dev/vda / ext4 defaults 0 0' '/dev/vdb /opt ext4 defaults 0 0' > /etc/fstab
cat > /etc/systemd/system/agent.service <<END
[Unit]
After=systemd-logind.service systemd-user-sessions.service
[Service]
ExecStart=/usr/bin/python3 -I /opt/source/tests/system/agent.py
[Install]
WantedBy=multi-user.target
END
systemctl enable agent.service
systemctl mask getty.target apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer e2scrub_all.timer \\
    e2scrub_reap.service fstrim.timer
"""


@dataclass(frozen=True)
class Disks:
    debian: Path
    opt: Path


def lacks():
    """What stops this host from building or booting the guest, each with its way out."""
    found = []
    if platform.machine() != "x86_64":
        found.append("an x86-64 host, since the guest's programs are run in a chroot to build it")
    if os.geteuid() != 0:
        found.append("root, for mmdebstrap and chroot: sudo make test-system")
    path = f"{os.environ['PATH']}:/usr/sbin"
    packages = [package for program, package in HOST_PACKAGES.items() if not shutil.which(program, path=path)]
    if not Path("/usr/share/keyrings/debian-archive-keyring.gpg").exists():
        packages.append("debian-archive-keyring")
    if packages:
        found.append(f"packages: apt-get install --no-install-recommends {' '.join(packages)}")
    return "".join(f"The system tests need {lack}\n" for lack in found)


def fresh_disks(folder):
    """Disks that no guest has written to, with the working tree installed."""
    disks = Disks(folder / "debian.img", folder / "opt.img")
    with _cache():
        _install_working_tree()
        _make_disk(TREE / "opt", disks.opt, "1G")
        _run("cp", "--sparse=always", "--reflink=auto", DEBIAN, disks.debian)
    return disks


@contextlib.contextmanager
def _cache():
    """Up to date, and ours alone."""
    CACHE.mkdir(parents=True, exist_ok=True)
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    requirements = project["dependencies"] + TEST_TOOLS
    umask = os.umask(0o022)
    try:
        with open(CACHE / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            debian = (SUITE, PACKAGES, SET_UP)
            _unless_built("Debian", debian, _build_debian)
            _unless_built("venv", (debian, requirements), lambda: _build_venv(requirements))
            yield
    finally:
        os.umask(umask)


def _unless_built(name, recipe, build):
    stamp, digest = CACHE / f"{name}.built", hashlib.sha256(repr(recipe).encode()).hexdigest()
    if not stamp.exists() or stamp.read_text() != digest:
        print(f"Building the guest's {name} in {CACHE}", flush=True)
        stamp.unlink(missing_ok=True)
        build()
        stamp.write_text(digest)


def _build_debian():
    (CACHE / "venv.built").unlink(missing_ok=True)
    _remove(TREE)
    _run("mmdebstrap", "--mode=root", "--variant=apt", f"--include={PACKAGES}", SUITE, TREE)
    _in_tree("sh", "-ec", SET_UP)
    shutil.copy(max(TREE.glob("boot/vmlinuz-*")), KERNEL)
    shutil.copy(max(TREE.glob("boot/initrd.img-*")), INITRD)
    _make_disk(TREE, DEBIAN, "4G")


def _build_venv(requirements):
    """The host's pip fetches, since it knows the way to an index. The guest's installs, so that paths are its own."""
    _remove(TREE / "opt/spooler")
    _in_tree("python3", "-m", "venv", "/opt/spooler")
    with tempfile.TemporaryDirectory(dir=TREE / "tmp") as wheels:
        _pip("download", "--only-binary=:all:", f"--python-version={PYTHON}", f"--dest={wheels}", *requirements)
        _install(*Path(wheels).iterdir())
    # pytest compiles its plugins in its own way, which would take many seconds under emulation.
    _in_tree("/opt/spooler/bin/pytest", "--help")


def _install_working_tree():
    dist, source = TREE / "opt/dist", TREE / "opt/source"
    _remove(dist, source)
    _pip("wheel", "--no-deps", f"--wheel-dir={dist}", REPOSITORY)
    _install(*dist.iterdir())
    listed = _run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", *SOURCES, cwd=REPOSITORY)
    for name in listed.split("\0"):
        if (REPOSITORY / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, source / name)
    _run("chmod", "-R", "u=rwX,go=rX", source)
    _in_tree("python3", "-m", "compileall", "-q", "/opt/source")


def _install(*wheels):
    inside = (f"/{wheel.relative_to(TREE)}" for wheel in wheels)
    _in_tree("/opt/spooler/bin/pip", "install", "--no-index", "--no-deps", "--force-reinstall", *inside)


def _make_disk(folder, disk, size):
    disk.unlink(missing_ok=True)
    _run("mke2fs", "-q", "-t", "ext4", "-E", "lazy_itable_init=0", "-d", folder, disk, size)


def _remove(*paths):
    """An interrupted mmdebstrap may have left the host's /dev mounted in the tree."""
    _run("rm", "-rf", "--one-file-system", *paths)


def _pip(*words):
    _run(sys.executable, "-m", "pip", *words)


def _in_tree(*command):
    _run("chroot", TREE, "env", "-i", "PATH=/usr/sbin:/usr/bin", "LANG=C.UTF-8", *command)


def _run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} exited {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


if __name__ == "__main__":
    if lacking := lacks():
        sys.exit(lacking.strip())
    with _cache():
        pass
