"""A Debian machine with real systemd and cgroup v2, in QEMU, with no network.

Its users are root, alice, bob, and admin, who alone may sudo. /opt/spooler is a virtual environment with the working
tree installed, and is on nobody's PATH. /opt/dist has that wheel, and /opt/source the tests.
"""

import json
import socket
import subprocess

from system.image import INITRD, KERNEL

PATIENCE = 300


class Guest:
    def __init__(self, disks, console):
        self._disks, self._console = disks, console
        self._qemu = None

    @property
    def is_on(self):
        return self._qemu is not None

    def boot(self):
        """Returns once systemd has started all that it will."""
        assert not self.is_on, "the guest is already on"
        self._channel, theirs = socket.socketpair()
        self._received, self._last_id = b"", 0
        with theirs, open(self._console, "ab") as console:
            self._qemu = subprocess.Popen(
                self._command(theirs.fileno()),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
            )
        self._answer(PATIENCE)
        self.run("systemctl is-system-running --wait", check=False)

    def power_off(self):
        """As if the plug were pulled: what the guest has not sent to its disks is lost."""
        if self.is_on:
            self._qemu.kill()
            self._qemu.wait()
            self._channel.close()
            self._qemu = None

    def run(self, line, user="root", check=True, timeout=PATIENCE):
        """Run a line of bash in a new login session, in the user's home. What it leaves in the background lives on."""
        assert self.is_on, "the guest is off"
        self._last_id += 1
        request = {"id": self._last_id, "line": line, "user": user, "timeout": timeout}
        self._channel.sendall(json.dumps(request).encode() + b"\n")
        answer = self._answer(timeout + 60)
        done = subprocess.CompletedProcess(line, answer["returncode"], answer["stdout"], answer["stderr"])
        evidence = f"{user}$ {line}\n{done.stdout}{done.stderr}"
        assert done.returncode is not None, f"not done in {timeout}s: {evidence}"
        assert not (check and done.returncode), f"exit code {done.returncode}: {evidence}"
        return done

    def until(self, line, user="root", timeout=PATIENCE):
        """Repeat a line, in one login session, until it exits 0. The output is that of the last try."""
        return self.run(f"until (\n{line}\n); do sleep 0.5; : >/dev/stdout 2>/dev/stderr; done", user, timeout=timeout)

    def _answer(self, timeout):
        """Answers to earlier requests, whose tests were interrupted, are passed over."""
        self._channel.settimeout(timeout)
        while True:
            while b"\n" not in self._received:
                try:
                    more = self._channel.recv(1 << 16)
                except (TimeoutError, ConnectionError):
                    more = b""
                if not more:
                    self.power_off()
                    tail = self._console.read_text(errors="replace")[-3000:]
                    raise AssertionError(f"the guest does not answer; {self._console} ends:\n{tail}")
                self._received += more
            line, _, self._received = self._received.partition(b"\n")
            if (answer := json.loads(line))["id"] == self._last_id:
                return answer

    def _command(self, channel):
        return [
            *("setpriv", "--pdeathsig", "KILL"),  # so that a killed pytest leaves no guest
            *("qemu-system-x86_64", "-nodefaults", "-no-reboot", "-display", "none", "-serial", "stdio"),
            *("-accel", "tcg"),  # KVM is absent or hangs in many virtual machines
            *("-nic", "none", "-smp", "2", "-m", "2G", "-device", "virtio-rng-pci"),
            *("-kernel", KERNEL, "-initrd", INITRD),
            *("-append", "root=/dev/vda rw console=ttyS0 quiet panic=-1 mitigations=off fsck.mode=skip"),
            # The host's cache outlives QEMU, so passing the guest's flushes on to the host's disk would add only time.
            *("-drive", f"file={self._disks.debian},format=raw,if=virtio,cache=unsafe"),
            *("-drive", f"file={self._disks.opt},format=raw,if=virtio,cache=unsafe"),
            *("-chardev", f"socket,id=agent,fd={channel}"),
            *("-device", "virtio-serial-pci", "-device", "virtserialport,chardev=agent,name=agent"),
        ]
