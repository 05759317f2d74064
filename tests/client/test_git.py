"""What a job records of the checkout that it was submitted from."""

import json

import pytest

import spooler
from checkout import Checkout
from harness import until, write
from spooler.client import git
from spooler.model.checkout import Git, head_of


@pytest.fixture(autouse=True)
def git_is_never_late(monkeypatch):
    monkeypatch.setattr(git, "PATIENCE", 30)


@pytest.fixture
def project(tmp_path):
    return Checkout(tmp_path / "project", {"train.py": "print(1)\n", "sub/job.sh": "true\n"})


def recorded(spool, *words, **run):
    """On a very busy machine git may be too late, and dirty is then unknown."""
    return until(lambda: (found := spool.status(spool.submit(*words, **run))["git"])["dirty"] is not None and found)


def test_commands_scripts_and_sweeps_record_the_commit_the_branch_and_changes(spool, project):
    clean = {"commit": project.head, "branch": "main", "dirty": False}
    project.write({".git/info/exclude": "*.out", "ignored.out": ""})
    assert recorded(spool, "--", "true", cwd=project.path) == clean
    assert recorded(spool, "job.sh", cwd=project / "sub") == clean
    assert recorded(spool, project / "train.py") == clean
    project.write({"helper.py": ""})
    assert recorded(spool, "--", "true", cwd=project.path) == clean | {"dirty": True}
    (project / "helper.py").unlink()
    project.write({"train.py": "print(2)\n"})
    index = (project / ".git/index").stat()
    assert recorded(spool, "--array", "0-1", "--", "true", cwd=project.path) == clean | {"dirty": True}
    assert (project / ".git/index").stat().st_ino == index.st_ino
    sweep = spool.final(spool.jobs()[-1]["id"])
    assert [task["git"] for task in spool.tasks(sweep["id"])] == [sweep["git"]] * 2
    assert f"git        {project.head[:10]} on main, dirty\n" in spool.ctl("status", sweep["id"]).stdout
    assert "git" not in spool.status(spool.submit("--", "true"))
    spool.end()
    spool.layout.ledger.unlink()
    assert spool.start().status(sweep["id"])["git"] == sweep["git"]


def test_loop_of_python_submits_notices_each_edit_and_commit_but_seldom_runs_git(spool, project, monkeypatch):
    monkeypatch.chdir(project.path)
    monkeypatch.setattr(git, "_ASK_EVERY", 3600)
    (project / "generated").mkdir()
    executor, started, real = spooler.Spool(spool.root, snapshot=False).options(hold=True), [], git.GitCommand
    monkeypatch.setattr(git, "GitCommand", lambda *words: started.append(words) or real(*words))

    def submit():
        return spool.status(executor.submit(abs, 1).id)["git"]

    until(lambda: started.clear() or (submit() and not started))
    assert submit() == {"commit": project.head, "branch": "main", "dirty": False} and not started
    project.write({"train.py": "print(2)\n"})
    assert submit()["dirty"] is True
    commit = project.commit()
    assert submit() == {"commit": commit, "branch": "main", "dirty": False}
    for name in ("sub/helper.py", "generated/config.yaml"):
        until(lambda: started.clear() or (submit()["dirty"] is False and not started))
        project.write({name: ""})
        assert submit()["dirty"] is True
        project.commit()


def test_note_says_when_the_commit_had_changed_by_the_start(spool, project):
    before, same = project.head, spool.final(spool.submit("--", "true", cwd=project.path))
    late, copied = (spool.submit("--hold", *flags, "train.py", cwd=project.path) for flags in ([], ["--snapshot"]))
    after = project.commit()
    spool.ctl("release", late, copied)
    assert spool.final(late)["notes"] == [
        f"the commit of {project.path} changed from {before[:10]} at the submit to {after[:10]} at the start"
    ]
    assert same["notes"] == spool.final(copied)["notes"] == []


@pytest.mark.parametrize("program", [None, "exec /bin/sleep 600", "exit 128", "echo nonsense"])
def test_git_that_is_missing_hangs_or_fails_leaves_only_dirty_unknown(spool, project, program):
    folder = write(spool.scratch / "bin", {})
    if program:
        write(folder / "git", f"#!/bin/sh\n{program}\n").chmod(0o755)
    job = spool.submit("--", "/bin/true", cwd=project.path, env={"PATH": str(folder)})
    assert spool.final(job)["git"] == {"commit": project.head, "branch": "main", "dirty": None}


def test_repository_cannot_make_a_submit_run_its_monitor(spool, project):
    project.git("config", "core.fsmonitor", f"touch {spool.scratch}/ran; false")
    spool.final(spool.submit("--snapshot", "--", "true", cwd=project.path))
    assert not (spool.scratch / "ran").exists()


def test_head_is_read_as_git_reads_it(project, tmp_path):
    def both(root):
        told = git.state_of(str(root), 30)
        assert head_of(str(root)) == told._replace(dirty=None)
        return told

    project.git("checkout", "-q", "-b", "try/wider")
    project.git("pack-refs", "--all")
    assert both(project.path) == Git(project.head, "try/wider", False)
    project.git("worktree", "add", "-q", "--detach", tmp_path / "other")
    assert both(tmp_path / "other") == Git(project.head, None, False)
    project.git("init", "-q", "-b", "new", tmp_path / "empty")
    assert both(tmp_path / "empty") == Git(None, "new", False)


def test_forged_git_in_a_drop_rejects_only_that_drop(spool, project):
    sent = json.loads((spool.folder(spool.submit("--", "true", cwd=project.path)) / ".submission.json").read_text())
    for number, forged in enumerate([[[], 1, 2], ["\x1b[2J", None, None], "text"]):
        files = {"job.toml": 'command = "true"', ".submission.json": json.dumps(sent | {"git": forged})}
        assert spool.run(f"forged{number}", files)["reason"] == ".submission.json is damaged; submit the job again"
