"""What the stand-in for NVIDIA's library reports."""

import fcntl
import os

G = 1 << 30


class Driver:
    def __init__(self, folder):
        folder.mkdir()
        self.path = folder / "state"
        self.set()

    def set(self, cards=((16 * G, 0, 0),) * 2, processes=(), error=0):
        lines = [f"driver {error}", *("card {} {} {}".format(*card) for card in cards)]
        lines += ["process {} {} {}".format(*process) for process in processes]
        self.path.with_name("new").write_text("\n".join(lines) + "\n")
        self.path.with_name("new").rename(self.path)

    def is_open(self):
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(folder)
        return False
