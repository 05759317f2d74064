"""A FUSE mount that hangs when it is told to. It speaks the kernel's protocol itself, so it needs only /dev/fuse.

Every name in it is a link to that name in an ordinary folder, and the kernel may cache nothing. While it hangs, it
takes each request and holds the answer back, so not even KILL ends a process that waits for it.
"""

import contextlib
import ctypes
import errno
import os
import select
import stat
import struct
import subprocess
import sys

LOOKUP, FORGET, GETATTR, READLINK, STATFS, INIT, INTERRUPT, BATCH_FORGET = 1, 2, 3, 5, 17, 26, 36, 42
ROOT = 1
MNT_DETACH = 2
LONGEST_HANG = 300
"""A failed test that waits for a hung process must end too."""


class HungMount:
    def __init__(self, path, behind, server):
        self.path = path
        self.behind = behind
        """The ordinary folder that has its files."""
        self.pid = server.pid
        self._server = server

    def _tell(self, word):
        print(word, file=self._server.stdin, flush=True)
        return int(self._server.stdout.readline())

    def hang(self):
        self._tell("hang")

    def answer(self):
        self._tell("answer")

    def held(self):
        """How many requests wait for their answer."""
        return self._tell("count")


@contextlib.contextmanager
def mounted(path, behind):
    """Mount it before a shared spool's daemon starts, since that has a mount namespace of its own."""
    import pytest

    for folder in (path, behind):
        folder.mkdir(exist_ok=True)
    command = [sys.executable, "-I", "-S", __file__, path, behind]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        if (said := server.stdout.readline().strip()) != "mounted":
            pytest.skip(f"needs root and /dev/fuse: {said}")
        yield HungMount(path, behind, server)


class Server:
    def __init__(self, device, behind):
        self._device = device
        self._behind = os.fsencode(behind)
        self._nodes = {}

    def _attributes(self, node):
        mode = stat.S_IFDIR | 0o755 if node == ROOT else stat.S_IFLNK | 0o777
        return struct.pack("6Q10I", node, 0, 0, 0, 0, 0, 0, 0, 0, mode, 1, 0, 0, 0, 4096, 0)

    def _body(self, operation, node, argument):
        if operation == INIT:
            return struct.pack("4I2HI", 7, 22, 0, 0, 16, 12, 4096)
        if operation == LOOKUP:
            node = self._nodes.setdefault(argument.rstrip(b"\0"), len(self._nodes) + ROOT + 1)
            return struct.pack("4Q2I", node, 0, 0, 0, 0, 0) + self._attributes(node)
        if operation == GETATTR:
            return bytes(16) + self._attributes(node)
        if operation == READLINK:
            return self._behind + b"/" + list(self._nodes)[node - ROOT - 1]
        return bytes(80) if operation == STATFS else None

    def _answer(self, request):
        _, operation, number, node = struct.unpack_from("2I2Q", request)
        body = self._body(operation, node, request[40:])
        error, body = (-errno.ENOSYS, b"") if body is None else (0, body)
        with contextlib.suppress(FileNotFoundError):
            os.write(self._device, struct.pack("IiQ", 16 + len(body), error, number) + body)

    def serve(self):
        """Returns when the test closes our stdin, or dies."""
        hangs, held = False, []
        while True:
            if not (ready := select.select([0, self._device], [], [], LONGEST_HANG if held else None)[0]):
                hangs = False
            elif 0 not in ready:
                with contextlib.suppress(BlockingIOError):
                    request = os.read(self._device, 1 << 16)
                    if struct.unpack_from("2I", request)[1] not in (FORGET, INTERRUPT, BATCH_FORGET):
                        held.append(request)
            elif word := os.read(0, 100).strip():
                hangs = {b"hang": True, b"answer": False}.get(word, hangs)
                print(len(held), flush=True)
            else:
                return
            while held and not hangs:
                self._answer(held.pop(0))


def main(path, behind):
    libc = ctypes.CDLL(None, use_errno=True)
    try:
        device = os.open("/dev/fuse", os.O_RDWR | os.O_NONBLOCK)
    except OSError as error:
        return print(error.strerror)
    options = f"fd={device},rootmode=40000,user_id=0,group_id=0,allow_other"
    if libc.mount(b"hung", os.fsencode(path), b"fuse", ctypes.c_ulong(0), options.encode()):
        return print(os.strerror(ctypes.get_errno()))
    try:
        print("mounted", flush=True)
        return Server(device, behind).serve()
    finally:
        os.close(device)  # which fails every request that waits
        libc.umount2(os.fsencode(path), MNT_DETACH)


if __name__ == "__main__":
    main(*sys.argv[1:])
