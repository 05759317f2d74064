"""Files and names as people write them, through a real daemon."""

import csv
import json
import pty
import tty

import pytest

from harness import write
from spooler.cli.views.job_output import OutputWriter
from spooler.executor.dask_relay import cluster
from spooler.model.layout import own_name
from spooler.model.states import State
from spooler.model.status import Status
from terminal import Terminal

WAYS = {
    "clean": lambda text: text.encode(),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "loose": lambda text: ("\n" + text.replace("\n", "\n \n").rstrip()).encode(),
    "joined": lambda text: b"".join(line.encode("utf-8-sig") for line in text.splitlines(keepends=True)),
}


def test_every_file_gives_the_same_result_however_it_was_saved(idle):
    write(idle.layout.settings, WAYS["utf-16"]('Settle = "1s"\n[CAPACITY]\nCPUs = 7\nmem = "12 gb"'))
    spool, drops = idle.start(), []
    for way, save in WAYS.items():
        manifest = 'Command = ["echo"]\nCPUS = 2\nMem = "1.5 GiB"\ntime = 01:30:00\neach = "list"\n'
        drops += [
            spool.drop(way, {"job.toml": save(manifest), "list": save("Zoë\n")}),
            spool.drop(f"{way}.SH", save("#spool --CPUS 2 --mem 1.5 gb\n#SPOOL --time 1h30m\necho Zoë\n")),
            spool.drop(f"{way}.slurm", save("#!/bin/bash\n#SBATCH -c 2 --mem 1536\n#sbatch -t 90\necho Zoë\n")),
        ]
    for status in map(spool.final, drops):
        assert status["request"] == {"cpus": 2, "mem": 1536 << 20, "gpus": 0, "time": 5400}, status
        assert spool.stdout(spool.tasks(status["id"])[0] if "tasks" in status else status) == "Zoë\n", status
    assert spool.run("capitals", {"Job.TOML": 'command = "true"'})["state"] == "completed"
    assert spool.run("wide.sh", "#SBATCH -c 8\ntrue")["reason"] == "asks for 8 CPUs, and the spool has 7"


@pytest.mark.parametrize("way", [way for way in WAYS if way != "joined"])
def test_cluster_is_found_by_name_however_the_file_was_saved(tmp_path, monkeypatch, way):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    write(tmp_path / "spooler", {"clusters.toml": WAYS[way]('# Zoë\nHPC = "tcp://head:8786 "\n')})
    assert cluster._address("hpc") == "tcp://head:8786"
    with pytest.raises(cluster.Unreachable, match=r"did you mean HPC\?"):
        cluster._address("hpcc")


SLURM_SCRIPT = """\
#!/bin/sh
#SBATCH --job-name=fit        # it's short
#SBATCH --partition=gpu
#SBATCH -N 1 -n 1 --cpus-per-task=2
#SBATCH --mem-per-cpu=100
#SBATCH -o logs/%x_%A_%a.out
set -eu
source /dev/null
cd "$SLURM_SUBMIT_DIR"
srun -u echo $SLURM_JOB_NAME $SLURM_ARRAY_TASK_ID $SLURM_CPUS_PER_TASK $SLURM_MEM_PER_NODE ${SLURM_NTASKS-unset}
"""


def test_slurm_script_runs_and_only_it_sees_slurm(spool):
    done = spool.ctl("submit", "--array", "3-4", write(spool.scratch / "fit.sbatch", SLURM_SCRIPT))
    assert (done.stdout, done.stderr) == ("1\n", "spoolctl: #SBATCH --partition has no effect here\n")
    assert spool.final(1)["notes"] == ["#SBATCH --partition has no effect here"]
    logs = {path.name: path.read_text() for path in (spool.scratch / "logs").iterdir()}
    assert logs == {f"fit_1_{task}.out": f"fit {task} 2 200 unset\n" for task in (3, 4)}
    assert spool.stdout(spool.run("plain.sh", "env | grep -c -e ^SLURM_ -e ^BASH_FUNC_srun")) == "0\n"
    wide = spool.run("wide.sh", "#SBATCH --nodes=2\ntrue")
    assert (wide["state"], "2 machines, and a spool has one" in wide["reason"]) == ("rejected", True)


def test_odd_names_work_as_jobs_and_stay_text_wherever_they_are_shown(spool):
    forged = "a\n2026-01-01T00:00:00.000Z ERROR   forged\x1b]0;title\x07"
    names = ["-rf", "[red]Zoë :cat:", "me@lab@", forged, "=1+1 " + "é" * 125]
    for name in names:
        assert spool.run(name, "#!/bin/sh\necho ran")["state"] == "completed"
    found = json.loads(spool.ctl("status", "--json", "--", *(name + "@" * name.endswith("@") for name in names)).stdout)
    assert [job["name"] for job in found] == names
    job = spool.submit("--name=-x[/]\x1b[2J", "--param", "v==cmd(),@a\x1b[2J", "--", "echo", "{v}")
    spool.final(job)
    rows = list(csv.reader(spool.ctl("result", job).stdout.splitlines()))
    assert [(row[1], row[3]) for row in rows[1:]] == [("'=cmd()",) * 2, (r"'@a\x1b[2J",) * 2]
    with Terminal(spool, "status", columns=200) as terminal:
        screen = terminal.ended()
    assert (len(screen.split("\n")), terminal.screen.title) == (7, "")
    assert all(text in screen for text in ("[red]Zoë :cat:", r"forged\x1b]0;title\x07", r"-x[/]\x1b[2J"))
    assert not any(line.startswith("2026-01-01") or not line.isprintable() for line in spool.log().splitlines())


@pytest.mark.parametrize(
    ("user", "shown"),
    [(own_name(), "\x1b[2Jé\t\x9b\r\n"), ("another", "\\x1b[2Jé\t\\x9b\n")],
    ids=["own", "another's"],
)
def test_only_ones_own_output_may_act_on_the_terminal(user, shown):
    master, slave = pty.openpty()
    tty.setraw(slave)
    with open(master, "rb", buffering=0) as screen, open(slave, "w") as stream:
        echo = OutputWriter(stream, Status(1, "a", user, State.RUNNING, "", ""))
        for piece in (b"\x1b[2J\xc3", b"\xa9\t\xc2\x9b\r\n"):
            echo.write(piece)
        assert screen.readline().decode() == shown
