"""A git checkout to submit jobs from."""

import os
import subprocess

_ENV = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_SYSTEM": os.devnull, "PATH": os.environ["PATH"]}


class Checkout:
    def __init__(self, path, files, **identity):
        self.path, self._identity = path, identity
        self.write(files)
        if identity:
            subprocess.run(["chown", "-R", f"{identity['user']}:{identity['group']}", path], check=True)
        self.git("init", "-q", "-b", "main")
        self.commit()

    def __truediv__(self, name):
        return self.path / name

    def write(self, files):
        for name, text in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_bytes(text if isinstance(text, bytes) else text.encode())

    def git(self, *words):
        settings = ["-c", "user.name=Ada", "-c", "user.email=ada@example.org", "-c", "protocol.file.allow=always"]
        argv = ["git", *settings, *map(str, words)]
        return subprocess.check_output(argv, cwd=self.path, env=_ENV, text=True, **self._identity).strip()

    def commit(self):
        self.git("add", "-A")
        self.git("commit", "-q", "--allow-empty", "-m", "Change it")
        return self.head

    @property
    def head(self):
        return self.git("rev-parse", "HEAD")
