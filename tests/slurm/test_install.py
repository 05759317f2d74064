import os
import subprocess
import sys

import pytest

from spooler.client.admin import slurm_programs as installer

COMMANDS = ["sacct", "salloc", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun"]


def real_slurm(folder, *names):
    folder.mkdir()
    for name in names:
        (folder / name).write_text("#!/bin/sh\necho real\n")
        (folder / name).chmod(0o755)
    return folder


def test_it_writes_the_eight_commands_and_nothing_else(idle, tmp_path):
    before = set(tmp_path.rglob("*"))
    done = idle.ctl("install", "--slurm", "new/bin", umask=0o077)
    made = {str(path.relative_to(tmp_path)): path.stat().st_mode & 0o777 for path in set(tmp_path.rglob("*")) - before}
    assert made == dict.fromkeys(["new", "new/bin", *(f"new/bin/{name}" for name in COMMANDS)], 0o755)
    assert f"export PATH={tmp_path}/new/bin:" in done.stderr


def test_a_dry_run_writes_nothing(idle, tmp_path):
    assert "would write sacct, salloc" in idle.ctl("install", "--slurm", "bin", "--dry-run").stdout
    assert not (tmp_path / "bin").exists()


def test_one_real_command_keeps_all_from_being_written(idle, tmp_path):
    folder = real_slurm(tmp_path / "bin", "srun")
    (folder / "sinfo").symlink_to("/nowhere")
    assert "already has sinfo, srun" in idle.ctl("install", "--slurm", folder, code=1).stderr
    assert sorted(os.listdir(folder)) == ["sinfo", "srun"]
    assert "echo real" in (folder / "srun").read_text()


def test_it_replaces_its_own_commands(idle, tmp_path):
    idle.ctl("install", "--slurm", "bin")
    text = (program := tmp_path / "bin/srun").read_text()
    program.write_text(text.replace(sys.executable, "/old/python"))
    assert idle.ctl("install", "--slurm", "bin", env={"PATH": f"{tmp_path}/bin"}).stderr == ""
    assert program.read_text() == text


@pytest.mark.parametrize(("path", "warning"), [("ours:real", "hide sbatch in"), ("real:ours", "will run instead")])
def test_it_warns_of_a_real_slurm_on_the_path(idle, tmp_path, path, warning):
    real_slurm(tmp_path / "real", "sbatch")
    env = {"PATH": ":".join(str(tmp_path / name) for name in path.split(":"))}
    assert warning in idle.ctl("install", "--slurm", "ours", env=env).stderr


@pytest.mark.parametrize("flags", [["--user"], ["--spool", "other"]])
def test_flags_of_the_service_are_refused(idle, tmp_path, flags):
    assert "--slurm goes without" in idle.ctl("install", "--slurm", "bin", *flags, code=1).stderr
    assert not (tmp_path / "bin").exists()


def test_the_commands_work_in_any_environment(slurm, tmp_path):
    (tmp_path / "json.py").write_text("raise SystemExit('the wrong json')")
    env = {"SPOOL_DIR": str(slurm.spool.root), "PYTHONPATH": str(tmp_path), "PYTHONHOME": "/nowhere", "LC_ALL": "C"}
    assert subprocess.check_output([slurm.programs / "sinfo", "-h", "-o", "%c"], env=env, cwd=tmp_path) == b"4\n"


def test_the_commands_work_inside_a_job(slurm):
    job = slurm.spool.submit("--", "squeue", "-h", "-o", "%i %T")
    assert slurm.spool.stdout(slurm.spool.final(job)) == f"{job} RUNNING\n"


def test_a_python_whose_path_has_a_space_is_found(slurm, tmp_path, monkeypatch):
    (tmp_path / "my venv").symlink_to(sys.prefix)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "my venv/bin/python"))
    for step in installer.plan(tmp_path / "bin"):
        step.run()
    assert slurm.out(tmp_path / "bin/sinfo", "-h", "-o", "%c cpus") == "4 cpus\n"
