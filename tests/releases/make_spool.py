"""Writes this release's spool, for every later one to open: python tests/releases/make_spool.py

Run it once for each release, and never again for one that is out.
"""

import base64
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from releases import archive

import spooler
from harness import REPOSITORY, Spool, until
from spooler.host.machine import boot_id

# The name is made up from the start, since a real one such as "root" could not be told from other text afterwards.
DAEMON = f"""
import pwd, sys
real = pwd.getpwuid
pwd.getpwuid = lambda uid: pwd.struct_passwd(("{archive.USER}", *real(uid)[1:]))
from spooler.daemon.__main__ import main
sys.exit(main(sys.argv[1], detach=False))
"""
CALLS = "import spooler; calls = spooler.Spool(snapshot=False).options(name={!r}); calls.{}"
POOLED = "import spooler; spooler.Spool(max_workers=4, snapshot=False).options(name='pooled').submit(abs, -4)"
LEFT = """
from spooler.client.drops.write import drop_command
from spooler.model.layout import find_spool
from spooler.model.options import Options
drop_command(find_spool(None), Options("echo $INHERITED $GIVEN", "left", env={"GIVEN": "too"}))
"""
UNTIL_TOLD = 'until [ -e "$SPOOL_JOB_DIR/go" ]; do sleep 0.02; done'


def fill(spool):
    def submit(name, *words):
        return spool.submit("--name", name, *words, cwd="/")

    def call(name, how):
        spool.python("-c", CALLS.format(name, how), cwd="/")

    spool.run("finished.sh", "echo finished")
    spool.run("failed.toml", 'command = "echo failed; exit 7"')
    spool.run("retried.sh", '#SPOOL --retries 1\necho retried; test "$SPOOL_ATTEMPT" = 2')
    spool.run("rejected.sh", "#SPOOL --cpus 99\ntrue")
    call("returned", "submit(pow, 2, 5).result()")

    command = f"command = '''echo {{}}; test {{}} != b || {UNTIL_TOLD}'''"
    spool.drop("sweep", {"job.toml": f'each = "lines"\narray = "%1"\n{command}\n', "lines": "a\nb\nc\nd\n"})
    spool.drop("ended.sh", f"echo ended; {UNTIL_TOLD}; exit 3")
    until(lambda: spool.status("sweep")["id"] and spool.status("ended.sh")["id"])
    task, ended = spool.tasks(spool.status("sweep")["id"])[1], spool.status("ended.sh")
    until(lambda: spool.stdout(task) and spool.stdout(ended))
    spool.ask("pause", reason="kept for later releases")
    (spool.folder(task) / "go").touch()
    spool.when("sweep", state="queued")

    submit("queued", "--env", "GIVEN=given", "--", "sh", "-c", "echo $INHERITED $GIVEN")
    spool.ask("hold", jobs=[str(submit("held", "--", "echo", "held"))])
    submit("dependent", "--after", "held", "--", "echo", "dependent")
    call("function", "submit(pow, 2, 10)")
    call("calls", "sweep(round, number=[1.2, 2.7])")
    spool.when("dependent", reason_code="dependency")
    limits = ["--cpus", "2", "--mem", "300M", "--time", "7h", "--grace", "11", "--priority", "5", "--retries", "3"]
    submit("particular", *limits, "--after", "returned", "--after-any", "failed.toml", "--", "echo", "particular")
    submit("grid", "--param", "a=1,2", "--param", "b=x", "--", "echo", "{a}{b}")
    spool.when(spool.drop("slurm.sh", "#!/bin/bash\n#SBATCH -c 2 -p gpu\necho $SLURM_CPUS_PER_TASK"), state="queued")
    spool.python("-c", POOLED, cwd="/")

    spool.end()
    (spool.folder(ended) / "go").touch()
    until(lambda: "ending" in spool.layout.record(ended["id"], 1).read_text())
    spool.drop("dropped.sh", "echo dropped")
    spool.python("-c", LEFT, cwd="/")


def without_this_machine(spool):
    layout = spool.layout
    for folder in (layout.logs, *layout.root.glob("inbox/.store")):
        shutil.rmtree(folder)
    for path in (layout.lock, layout.socket, layout.facts / "cards"):
        path.unlink(missing_ok=True)
    text = archive.pack(layout.root).replace(boot_id(), "an-earlier-boot")
    text = re.sub(rf"{re.escape(sys.executable)}|/usr/bin/python3?\b|/bin/python3?\b", archive.PYTHON, text)
    text = re.sub(r'"before": \[.*?\], "after": \[.*?\]', '"before": [], "after": []', text)  # a call's import path
    binary = [base64.b64decode(content) for kind, _, _, content in archive.entries(text) if kind == "base64"]
    for own in (spool.scratch, REPOSITORY, sys.prefix, sys.base_prefix, Path.home(), os.uname().nodename):
        pattern = rb"(?<!\w)%s(?!\w)" % re.escape(os.fsencode(own))
        assert not any(re.search(pattern, part) for part in (text.encode(), *binary)), f"it holds {own}"
    return text


def main():
    os.umask(0o022)
    with tempfile.TemporaryDirectory() as scratch:
        spool = Spool(Path(scratch, "spool"), Path(scratch))
        spool.uses_cgroups = False  # a record would name them
        spool.env = {"PATH": "/usr/bin:/bin", "SPOOL_DIR": str(spool.root), "INHERITED": "inherited"}
        spool.configure(top='retry_backoff = "0.1s"', limits="min_free_disk = 0")
        try:
            fill(spool.start([sys.executable, "-c", DAEMON]))
        finally:
            spool.end()
        kept = Path(__file__).with_name(f"{spooler.__version__}.spool")
        kept.write_text(without_this_machine(spool))
    print(kept)


if __name__ == "__main__":
    main()
