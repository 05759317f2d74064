"""What ``submit``, ``doctor`` and the guide say of containers."""

import os
import re
import shlex

import pytest

from harness import REPOSITORY, text_of, until, write
from spooler.client.preflight import warnings_for
from spooler.model.flags import parse_flags

SCRIPTS = re.findall(r"```bash\n(.*?)```", (REPOSITORY / "docs/guides/containers.md").read_text(), re.DOTALL)
UUIDS = [f"GPU-{card:08x}-0000-0000-0000-000000000000" for card in (1, 2)]

# Stands in for each program, and notes its arguments.
ENGINE = """#!/bin/sh
echo "$@" >> calls
case $1 in
    run) exec sleep 600;;
esac
"""


@pytest.fixture
def programs(tmp_path, monkeypatch):
    folder = write(tmp_path / "bin", dict.fromkeys(("docker", "podman", "apptainer", "sudo"), ENGINE))
    for program in folder.iterdir():
        program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "job.sh", "#!/bin/bash\ncd /data\ndocker run --rm \\\n  --gpus all image\n")
    write(tmp_path / "job.py", "'''\ndocker run image\n'''")
    return folder


def warnings(line):
    options, rest = parse_flags(shlex.split(line))
    return warnings_for(options._replace(command=options.command or tuple(rest[1:])))


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("-- docker run image", "the command starts a Docker container, which escapes the job's limits"),
        ("-- docker run --gpus device=0 image", "the job's own are in $SPOOL_GPU_UUIDS"),
        ("-- docker run --cpuset-cpus 0 --gpus all image", "--gpus names physical cards"),
        ("-- timeout 5h sudo -n docker container run image", "Docker container"),
        ("-- docker compose -f a.yml up", "Docker container"),
        ("-- sh -c 'cd /; docker run image'", "Docker container"),
        ("--command 'cd / && A=1 /usr/bin/docker run --gpus device=$CUDA_VISIBLE_DEVICES image'", "physical cards"),
        ("-- bash job.sh", "job.sh starts a Docker container"),
        ("-- podman run --device nvidia.com/gpu=0 image", "nvidia.com/gpu=0 in the command names physical cards"),
    ],
)
def test_container_that_escapes_gets_one_warning(programs, line, said):
    (warning,) = warnings(line)
    assert said in warning


@pytest.mark.parametrize(
    "line",
    [
        "-- docker pull image",
        "-- docker build -t run .",
        "-- echo docker run",
        "-- grep 'a; docker run' job.sh",
        "-- python3 job.py",
        "-- podman run image",
        "-- apptainer exec --nv docker://image run",
        "-- docker run --cpuset-cpus 0 image",
        "--command 'true # docker run image'",
        "--command 'docker run --gpus device=$SPOOL_GPU_UUIDS image'",
    ],
)
def test_other_commands_get_none(programs, line):
    assert warnings(line) == []


def test_submitted_script_gets_the_warning_and_the_guides_scripts_do_not(programs, driver, idle):
    spool = idle.configure(cpus=8, capacity='mem = "64G"').start()
    assert "the script starts a Docker container" in spool.ctl("submit", "--hold", "job.sh").stderr
    assert len(SCRIPTS) == 3
    for script in SCRIPTS:
        write(spool.scratch / "guide.sh", script)
        assert spool.ctl("submit", "--hold", "guide.sh").stderr == ""


def test_guides_script_gives_docker_the_jobs_cards_and_cores_and_stops_the_container(programs, driver, idle):
    spool = idle.configure(cpus=8, capacity='mem = "64G"').start()
    write(spool.scratch / "guide.sh", SCRIPTS[2])
    job = spool.submit("--gpus", 2, "--cpus", 1, "guide.sh")
    run = until(lambda: text_of(spool.scratch / "calls")).split()
    assert run[run.index("--gpus") + 1] == f'"device={",".join(UUIDS)}"'
    assert [int(run[run.index("--cpuset-cpus") + 1])] == spool.status(job)["allocation"]["cpus"]
    spool.kill(job)
    spool.final(job)
    assert text_of(spool.scratch / "calls").splitlines()[1] == f"stop -t 20 {run[run.index('--name') + 1]}"


def test_guides_script_gives_podman_each_card(programs, driver, idle):
    spool = idle.configure(cpus=8, capacity='mem = "64G"').start()
    write(spool.scratch / "guide.sh", SCRIPTS[1])
    spool.final(spool.submit("--gpus", 2, "guide.sh"))
    assert " ".join(f"--device nvidia.com/gpu={uuid}" for uuid in UUIDS) in text_of(spool.scratch / "calls")


def test_doctor_speaks_only_of_the_programs_that_are_installed(programs, idle):
    idle.env["PATH"] = str(programs)
    (programs / "podman").unlink()
    rows = idle.start().doctor()
    assert "escape every limit" in rows["docker"] and "--nv" in rows["apptainer"]
    assert "podman" not in rows


def test_dropped_script_that_starts_docker_gets_a_note(spool):
    (note,) = spool.run("a.sh", "#!/bin/sh\nexit\ndocker run image")["notes"]
    assert note.startswith("the script starts a Docker container")
