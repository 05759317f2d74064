"""Jobs with the option snapshot: what they run, what they reach, and where their files go."""

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest

import spooler
from checkout import Checkout
from harness import text_of, until, write
from spooler.executor import protocol
from spooler.model.errors import SpoolError
from spooler.model.target import Key

FILES = {
    ".gitignore": "data/\noutputs/\n*.ckpt\n__pycache__/\n.venv/\n",
    "train.py": "import helper\nprint('old', helper.VALUE, open('config.yaml').read())\n",
    "helper.py": "VALUE = 'old'\n",
    "config.yaml": "old",
    "src/lib/__init__.py": "VALUE = 'old'\n",
}


@pytest.fixture
def project(tmp_path, idle):
    idle.env["PATH"] = f"{Path(sys.executable).parent}:{idle.env['PATH']}"
    return Checkout(tmp_path / "work" / "project", FILES)


def edit(project):
    for name in FILES:
        if (project / name).exists():
            project.write({name: (project / name).read_text().replace("old", "new")})


def hold(spool, project, *words, **run):
    return spool.submit("--snapshot", "--hold", *words, **{"cwd": project.path} | run)


def finish(spool, job):
    """Releases a job, and returns what it printed."""
    spool.ctl("release", job)
    status = spool.final(job)
    assert status["state"] == "completed", (status, spool.stderr(job))
    return spool.stdout(job)


def run(spool, project, line, *flags):
    status = spool.final(spool.submit("--snapshot", *flags, "--command", line, cwd=project.path))
    assert status["state"] == "completed", (status, spool.stderr(status))
    return status


@contextlib.contextmanager
def no_delivery(spool):
    """Holds up each delivery just before its first file appears in the project."""
    descriptor = os.open(spool.boxes.copies, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    try:
        yield
    finally:
        os.close(descriptor)


def kill_launcher(spool, job, attempt=1):
    os.kill(protocol.parse(spool.layout.record(Key(job), attempt).read_bytes()).launcher.pid, signal.SIGKILL)


def stored(spool):
    return {entry.name: entry.stat().st_size for entry in os.scandir(spool.inbox / ".store")}


def test_every_way_to_name_the_project_runs_the_code_as_it_was(spool, project):
    root, alias = project.path, spool.home / "alias"
    alias.symlink_to(root)
    (project / "linked.py").symlink_to(project / "train.py")
    project.write({"job.sh": '#SPOOL --snapshot\r\ncd "$(dirname "$0")"\r\npython train.py\r\n'})
    project.write({"slurm.sh": "#!/bin/bash\n#SBATCH -c 1\ncd $SLURM_SUBMIT_DIR; python train.py", "outputs/a": ""})
    subprocess.run([sys.executable, "train.py"], cwd=root, check=True, capture_output=True)  # leaves a __pycache__
    in_line = "import helper; print('old', helper.VALUE, 'old')"
    jobs = [
        hold(spool, project, "train.py"),
        hold(spool, project, "linked.py"),
        hold(spool, project, "slurm.sh"),
        hold(spool, project, "-", input=f"#!/usr/bin/env python3\n{FILES['train.py']}"),
        hold(spool, project, "--", "python", root / "train.py"),
        hold(spool, project, "--command", f"cd {root} && python train.py", cwd=root / "src"),
        hold(spool, project, "--command", f"cd {alias} && python train.py"),
        hold(spool, project, "--command", "cd ~/alias && python train.py", env={"PWD": str(alias)}),
        hold(spool, project, "--command", "cd ..; python train.py", cwd=root / "outputs"),
        hold(spool, project, "--cwd", "outputs/{id}", "--command", "cd -P ../..; python train.py"),
        hold(spool, project, "--cwd", spool.home, "--", "python", "-c", in_line, env={"PYTHONPATH": str(alias)}),
        spool.submit("--hold", "../job.sh", cwd=root / "src"),
    ]
    edit(project)
    assert [finish(spool, job) for job in jobs] == ["old old old\n"] * len(jobs)
    assert [spool.status(job)["notes"] for job in jobs] == [[]] * len(jobs)
    assert os.listdir(spool.boxes.copies) == [] and not (project / "src/lib/__pycache__").exists()


def test_python_submits_commands_with_a_snapshot_and_functions_without(spool, project, monkeypatch):
    monkeypatch.chdir(project.path)
    executor = spooler.Spool(spool.root).options(snapshot=True, hold=True)
    job = executor.options(command=[sys.executable, "train.py"]).submit()
    edit(project)
    assert finish(spool, job.id) == "old old old\n"
    with pytest.raises(SpoolError, match="a function's modules are saved without it"):
        executor.submit(abs, 1)


def test_copy_is_the_working_tree_with_its_submodules_links_modes_and_odd_names(spool, project, tmp_path):
    library, odd = Checkout(tmp_path / "library", {"code.py": "old", ".gitignore": "*.bin"}), "a b\n\udcff*'"
    project.git("submodule", "add", "-q", library.path, "vendor")
    project.write({"tool": "#!/bin/sh\necho tool", odd: "odd ", "gone.txt": "", "vendor/w.bin": " weights "})
    (project / "tool").chmod(0o755)
    (project / "link.yaml").symlink_to("config.yaml")
    project.commit()
    Checkout(project / "clone", {"code.py": "old"})
    (project / "gone.txt").unlink()
    project.write({"untracked.txt": " untracked "})
    line = (
        "./tool; cat a\\ * link.yaml vendor/w.bin vendor/code.py untracked.txt clone/code.py; ls gone.txt late.py || :"
    )
    job = hold(spool, project, "--command", line)
    project.write({"vendor/code.py": "new", "clone/code.py": "new", "config.yaml": "new", "late.py": "", odd: ""})
    (project / "untracked.txt").unlink()
    assert finish(spool, job) == "tool\nodd old weights old untracked old"


def test_git_in_the_job_sees_the_submitted_commit_also_from_a_worktree(spool, project, tmp_path):
    project.git("tag", "v1")
    project.git("worktree", "add", "-q", "-b", "other", tree := tmp_path / "tree")
    write(tree / "data", {"set": ""})
    line = (
        "git rev-parse HEAD; git describe --tags; git status --short --branch; cat $(git rev-parse --show-toplevel)/c*"
    )
    job, commit = hold(spool, project, "--command", line, cwd=tree), project.head
    write(tree / "config.yaml", "new")
    project.git("-C", tree, "commit", "-qam", "Change it")
    assert finish(spool, job) == f"{commit}\nv1\n## other\nold"


def test_ignored_files_are_reached_in_place_at_any_depth_and_above_the_project(spool, project):
    project.write({"data/set": "1", "src/lib/data/deep/set": "2", "src/a.ckpt": "3", "../beside/set": "4"})
    project.write({"raw/.gitkeep": "", "raw/big.ckpt": "5"})
    line = "cat data/set src/lib/data/deep/set src/a.ckpt ../beside/set raw/big.ckpt outputs/late; realpath data raw"
    job = hold(spool, project, "--command", line)
    project.write({"data/set": "0", "outputs/late": "6"})
    assert finish(spool, job) == f"023456{project / 'data'}\n{project / 'raw'}\n"


def test_new_files_end_up_in_the_project_and_status_says_where_they_are(spool, project, gate):
    project.write({"data/set": ""})
    line = "mkdir -p outputs/run empty; echo 1 | tee data/made outputs/run/m src/plot.png ../up.txt; "
    line += f"ln -s $PWD/outputs/run outputs/latest; {gate.wait}"
    job = spool.submit("--snapshot", "--output", "logs/{id}.out", "--command", line, cwd=project.path)
    copy = Path(f"{spool.boxes.copy_base(Key(job))}{project.path}")
    until((copy / "outputs/latest").exists)
    assert text_of(project / "data/made") == text_of(project / "logs/1.out") == "1\n"
    assert f"go at the end; until then they are in {copy}\n" in spool.ctl("status", job).stdout
    gate.open()
    up = project.path.parent / "up.txt"
    assert spool.final(job)["notes"] == [f"moved to {project.path}: {up}, empty/, outputs/, src/plot.png"]
    assert [text_of(project / name) for name in ("outputs/latest/m", "src/plot.png", "../up.txt")] == ["1\n"] * 3
    spool.ctl("clean", "--yes")
    assert (project / "data/made").exists() and (project / "outputs/run/m").exists() and not stored(spool)


def test_job_that_changes_a_tracked_file_changes_nothing_for_others_and_clean_spares_its_version(spool, project):
    line = "cat config.yaml; echo ' mine' >> config.yaml; rm helper.py"
    first, second = (
        hold(spool, project, "--command", line),
        hold(spool, project, "--", "cat", "config.yaml", "helper.py"),
    )
    assert finish(spool, first) == "old"
    spool.ctl("retry", first)
    kept = spool.folder(first) / "kept-files"
    assert spool.final(first)["notes"][0].endswith(
        f"config.yaml could not go to the project, and is in {kept}/attempt-1"
    )
    assert spool.stdout(first) == "old" and finish(spool, second) == "oldVALUE = 'old'\n"
    assert text_of(kept / "attempt-2/config.yaml") == "old mine\n" and project.git("status", "--short") == ""
    assert f"but in {kept}; save them, then run" in spool.ctl("clean", "--yes").stderr
    assert [job["id"] for job in spool.jobs()] == [first]
    assert f"but in {kept}; they go too" in spool.ctl("clean", first, "--yes").stderr and not kept.exists()


def test_tasks_share_one_snapshot_and_none_loses_a_file_of_the_same_name(spool, project):
    sweep = run(spool, project, "echo {task} > same.txt; echo {task} > own{task}.txt", "--array", "0-5")
    kept = [path.read_text() for path in (spool.folder(sweep) / "kept-files").glob("task-*/same.txt")]
    assert sorted([*kept, text_of(project / "same.txt")]) == [text_of(project / f"own{n}.txt") for n in range(6)]
    assert sweep["notes"] == [
        f"some of the tasks' files could not go to the project, and are in {spool.folder(sweep)}/kept-files"
    ]
    assert not list((spool.folder(sweep) / "tasks").rglob(".snapshot*"))


def test_task_that_takes_over_a_copy_finds_nothing_of_the_one_before(idle, project):
    spool, seen = (
        idle.configure(cpus=1).start(),
        "stat -c %i train.py; git log -1 --format=%s; cat config.yaml helper.py",
    )
    project.write({"data/set": ""})
    harm = "cp -p config.yaml data/was; printf bad > config.yaml; touch -r data/was config.yaml; rm helper.py data; "
    harm += "mv src moved{task}; ln -s /etc src; git -c user.name=a -c user.email=a commit -qam mine"
    sweep = run(spool, project, f"{seen}; ls . src/lib; {harm}", "--array", "0-4")
    outputs = [spool.stdout(task).split("\n", 1) for task in spool.tasks(sweep["id"])]
    listing = ".:\nconfig.yaml\ndata\nhelper.py\nsrc\ntrain.py\n\nsrc/lib:\n__init__.py\n"
    assert [text for _, text in outputs] == [f"Change it\noldVALUE = 'old'\n{listing}"] * 5
    assert outputs[0][0] == outputs[1][0] and os.listdir(spool.boxes.copies) == []
    assert project.git("status", "--short", "--untracked-files=no") == ""


def test_retry_and_later_steps_see_the_results_so_far_but_no_new_code(spool, project):
    project.write({"model.txt": "stale\n"})
    first = hold(spool, project, "--retries", 0, "--command", "echo step >> progress; wc -l < progress > model.txt")
    between = spool.submit("--snapshot", "--after", first, "--", "true", cwd=project.path)
    last = hold(spool, project, "--after", between, "--command", "cat model.txt config.yaml; ls late.py || :")
    finish(spool, first)
    spool.final(between)
    edit(project)
    project.write({"late.py": ""})
    assert "changed after the submit, but the snapshot of job 1 stays" in spool.ctl("retry", first).stderr
    spool.final(first)
    assert finish(spool, last) == "2\nold"
    assert "nothing was retried" in spool.ctl("retry", first, "--current-sources", code=1).stderr


def test_checkpoints_that_are_rotated_and_replaced_end_up_as_at_the_prompt(spool, project):
    project.write({"0.ckpt": "b", "1.ckpt": "a"})
    run(spool, project, "mv 1.ckpt 2.ckpt; mv 0.ckpt 1.ckpt; printf c > new; mv new 0.ckpt")
    assert [(text_of(path), path.is_symlink()) for path in sorted(project.path.glob("*.ckpt"))] == [
        (text, False) for text in "cba"
    ]


def test_file_that_a_job_moves_away_and_writes_anew_is_not_lost(spool, project):
    project.write({"a.ckpt": "old", "data/set": ""})
    said = spool.ctl("submit", "--snapshot", "--command", "mv a.ckpt data; printf new > a.ckpt", cwd=project.path)
    assert "`mv a.ckpt data` acts only on the link; write $SPOOL_PROJECT/a.ckpt" in said.stderr
    replaced = spool.folder(1) / "replaced-files/attempt-1"
    assert spool.final(1)["notes"][-1] == f"it replaced a.ckpt; what was there is in {replaced}"
    assert (text_of(project / "a.ckpt"), text_of(replaced / "a.ckpt")) == ("new", "old")


def test_renames_that_cannot_be_repeated_in_the_project_destroy_nothing(spool, project):
    files = {"a.ckpt": "a", "b.ckpt": "b", "outputs/model": "last", "data/model": "before"}
    project.write(files)
    line = "mv a.ckpt t; mv b.ckpt a.ckpt; mv t b.ckpt; rm data; mv outputs data; mkdir outputs; echo > outputs/model"
    job = run(spool, project, line)
    assert {name: text_of(project / name) for name in files} == files
    assert text_of(spool.folder(job) / "kept-files/attempt-1/outputs/model") == "\n"


def test_command_that_would_copy_or_remove_only_a_link_is_warned_of(spool, project):
    project.write({"data/set": "", "a.ckpt": "", "job.sh": "cp -a ./data work\n"})

    def is_warned(line):
        said = spool.ctl("submit", "--snapshot", "--hold", "--command", line, cwd=project.path).stderr
        return "acts only on the link" in said

    assert all(map(is_warned, ["bash job.sh", "true && rm -rf data", "rsync -a data /scratch"]))
    assert not is_warned("cp -r data/ w; cp -rL data w; cp a.ckpt w; cp -r src data; mv a.ckpt b.ckpt; rm -r w")


def test_ignored_file_that_was_written_after_the_jobs_version_stays(spool, project, gate):
    project.write({"best.ckpt": "first"})
    line = f"printf job > t; mv t best.ckpt; echo $$; {gate.wait}"
    spool.pids(job := spool.submit("--snapshot", "--command", line, cwd=project.path))
    project.write({"best.ckpt": "later"})
    os.utime(project / "best.ckpt", (time.time() + 1,) * 2)  # the two might share a tick of the clock
    gate.open()
    kept = spool.folder(spool.final(job)) / "kept-files"
    assert (text_of(project / "best.ckpt"), text_of(kept / "attempt-1/best.ckpt")) == ("later", "job")
    assert f"not in the project, but in {kept}" in spool.stderr(run(spool, project, "true", "--after", job))


def test_each_task_resumes_from_its_file_in_a_folder_that_another_task_made(spool, project):
    line = "mkdir -p state; echo step >> state/{task}; wc -l < state/{task}"
    sweep = run(spool, project, line, "--array", "0-1")["id"]
    spool.ctl("retry", f"{sweep}.0", f"{sweep}.1")
    assert spool.final(sweep)["notes"] == [] and list(map(spool.stdout, spool.tasks(sweep))) == ["2\n"] * 2


def test_job_reads_what_a_dependency_with_no_snapshot_wrote_but_no_new_code(spool, project):
    project.write({"features.csv": "stale ", "own.yaml": "old "})
    line = "printf 'fresh ' | tee features.csv made.csv"
    first = spool.submit("--hold", "--command", line, cwd=project.path)
    last = hold(spool, project, "--after", first, "--command", "cat features.csv made.csv own.yaml late.yaml || :")
    project.write({"own.yaml": "new", "late.yaml": "new"})
    finish(spool, first)
    assert finish(spool, last) == "fresh fresh old " and "features.csv is read as it is now" in spool.stderr(last)


def test_job_whose_move_is_cut_short_fails_and_its_retry_resumes_from_its_last_files(spool, project, gate):
    project.write({"last.ckpt": "0"})
    line = f"echo $$; {gate.wait}; cat last.ckpt; printf $SPOOL_ATTEMPT > t; mv t last.ckpt"
    spool.pids(job := spool.submit("--snapshot", "--command", line, cwd=project.path))
    after = spool.submit("--after", job, "--", "true")
    with no_delivery(spool):
        gate.open()
        spool.when(job, state="running", reason="moving its new files to the project")
        kill_launcher(spool, job)
        assert spool.final(job)["reason_code"] == "not_delivered" and spool.final(after)["state"] == "cancelled"
    spool.ctl("retry", job)
    assert spool.final(job)["state"] == "completed" and spool.stdout(job).endswith("\n1")
    assert text_of(project / "last.ckpt") == "2" and not list(project.path.glob(".spooler-*"))


def test_new_folders_have_the_mode_that_the_job_gave_them(spool, project):
    run(spool, project, "umask 002; mkdir open; echo > open/a; umask 077; mkdir closed; echo > closed/a")
    assert [(project / name).stat().st_mode & 0o777 for name in ("open", "closed")] == [0o775, 0o700]


def test_file_that_its_owner_edited_meanwhile_is_not_overwritten(spool, project):
    project.write({"notes.txt": "then"})
    job = hold(spool, project, "--command", "printf job > notes.txt")
    project.write({"notes.txt": "now"})
    finish(spool, job)
    assert (
        text_of(project / "notes.txt") == "now"
        and text_of(spool.folder(job) / "kept-files/attempt-1/notes.txt") == "job"
    )


def test_files_reach_a_project_on_another_disk_or_are_kept_if_it_is_full_or_gone(spool, small_disk):
    project = Checkout(small_disk / "project", FILES)
    line = "mkdir outputs; echo 1 > outputs/small; head -c 9000000 /dev/zero > large"
    job = spool.final(spool.submit("--snapshot", "--command", line, cwd=project.path))
    assert (job["state"], job["reason_code"]) == ("failed", "not_delivered") and "No space left" in job["reason"]
    assert text_of(project / "outputs/small") == "1\n" and not list(project.path.glob(".spooler-*"))
    assert (spool.folder(job) / "kept-files/attempt-1/large").stat().st_size == 9000000
    job = hold(spool, project, "--command", "cat ../config.yaml > result", cwd=project / "src")
    shutil.rmtree(project.path)
    finish(spool, job)
    assert text_of(spool.folder(job) / "kept-files/attempt-1/src/result") == "old" and not project.path.exists()


def test_files_of_a_killed_job_are_moved_and_those_of_a_lost_one_wait_for_its_retry(spool, project, gate):
    line = f"ls *.ckpt; touch $SPOOL_ATTEMPT.ckpt; echo $$ > {spool.scratch}/pid$SPOOL_ATTEMPT; {gate.wait}"
    job = spool.submit("--snapshot", "--command", line, cwd=project.path)
    until(lambda: text_of(spool.scratch / "pid1"))
    spool.kill(job, grace=0)
    assert spool.final(job)["notes"] == [f"moved to {project.path}: 1.ckpt"]
    spool.ctl("retry", job)
    pid = until(lambda: text_of(spool.scratch / "pid2"))
    kill_launcher(spool, job, 2)
    os.kill(int(pid), signal.SIGKILL)
    copy = Path(spool.final(job)["notes"][-1].rpartition("look in ")[2])
    assert (copy / "2.ckpt").exists() and "nothing to clean" in spool.ctl("clean", "--yes").stdout
    gate.open()
    spool.ctl("retry", job)
    assert spool.final(job)["state"] == "completed" and spool.stdout(job) == "1.ckpt\n2.ckpt\n"


def test_clean_of_a_copy_that_was_left_follows_no_link(spool, project, gate):
    project.write({"data/set": "precious", "../beside": "precious"})
    job = spool.submit("--snapshot", "--command", f"echo $$; {gate.wait}", cwd=project.path)
    (pid,) = spool.pids(job)
    kill_launcher(spool, job)
    os.kill(pid, signal.SIGKILL)
    assert spool.final(job)["state"] == "lost"
    spool.ctl("clean", job, "--yes")
    assert os.listdir(spool.boxes.copies) == os.listdir(spool.boxes.trash) == []
    assert text_of(project / "data/set") == text_of(project / "../beside") == "precious"


def test_same_content_is_stored_once_and_an_edit_adds_only_a_part(spool, project):
    project.write({f"assets/{number}": os.urandom(40_000) for number in range(100)})
    hold(spool, project, "--", "true")
    once = stored(spool)
    hold(spool, project, "train.py")
    assert stored(spool) == once
    project.write({"config.yaml": "new"})
    hold(spool, project, "train.py")
    assert sum(stored(spool).values()) < 1.25 * sum(once.values())


def test_snapshot_survives_a_rename_a_backup_and_a_rebuild(spool, project, tmp_path):
    jobs = [hold(spool, project, "train.py") for _ in range(2)]
    edit(project)
    spool.ctl("update", jobs[0], "--name", "a: new name")
    spool.ctl("backup", "spool.tar")
    spool.end()
    spool.root.rename(tmp_path / "lost")
    spool.root.mkdir()
    subprocess.run(["tar", "-xpf", "spool.tar", "-C", spool.root], cwd=tmp_path, check=True)
    spool.start().ask("resume")
    assert finish(spool, jobs[0]) == "old old old\n"
    spool.end()
    spool.layout.ledger.unlink()
    (spool.outbox / "train.py@2/status.json").unlink()
    assert spool.start().status(jobs[1])["git"]["commit"] == project.head
    spool.ctl("retry", jobs[1])
    assert spool.final(jobs[1])["snapshot"] == str(project.path) and spool.stdout(jobs[1]) == "old old old\n"


@pytest.mark.parametrize("kind", ["pth", "finder"])
def test_editable_install_imports_from_the_copy(spool, project, kind):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project / ".venv"], check=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": project / ".venv"}))
    write(packages / "lib.pth", f"{project / 'src'}\n" if kind == "pth" else "import __editable___lib_finder\n")
    finder = f"""if True:
        import sys, importlib.util
        MAPPING = {{"lib": "{project / "src/lib"}"}}
        class Finder:
            def find_spec(name, *_):
                if name in MAPPING:
                    return importlib.util.spec_from_file_location(name, MAPPING[name] + "/__init__.py")
        sys.meta_path.append(Finder)"""
    write(packages / "__editable___lib_finder.py", finder)
    own = write(spool.scratch / "own", {"sitecustomize.py": "print('customized')"})
    code = "import lib, sys; print(lib.VALUE, sys.prefix)"
    job = hold(spool, project, "--python", ".venv", "--env", f"PYTHONPATH={own}", "--", "python", "-c", code)
    line = "PYTHONPATH=. python -c 'import lib'"
    warned = spool.ctl("submit", "--snapshot", "--python", ".venv", "--command", line, cwd=project.path)
    edit(project)
    assert finish(spool, job) == f"customized\nold {project / '.venv'}\n"
    assert "the project's editable install will import your files" in warned.stderr


def test_path_of_the_project_in_a_file_is_warned_of_and_python_still_runs_the_copy(spool, project, tmp_path):
    project.write(
        {"job.sh": f"# in {project.path}\nls {project / 'data'}\ncd {project.path}\npython train.py", "data/a": ""}
    )
    (project / "shared.py").symlink_to(write(tmp_path / "shared.py", ""))
    said = spool.ctl("submit", "--snapshot", "--hold", "job.sh", cwd=project.path).stderr
    assert "leads out of the snapshot" in said and "(job.sh, line 3)" in said and "shared.py is a link to" in said
    edit(project)
    assert finish(spool, 1) == "a\nold old new\n"
    said = spool.ctl("submit", "--snapshot", "--", "python", tmp_path / "shared.py", cwd=project.path).stderr
    assert f"shared.py is outside {project.path}, so it is not in the snapshot" in said


def test_job_that_a_job_submits_gets_its_code_and_outlives_its_copy(spool, project):
    project.write({"data/set": "data"})
    line = "touch new.ckpt; printf made > config.yaml; spoolctl submit --hold --command 'python train.py; cat data/set'"
    outer = hold(spool, project, "--command", line)
    edit(project)
    inner = int(finish(spool, outer))
    assert "the project gets new.ckpt only when the job that submits this one has ended" in spool.stderr(outer)
    assert finish(spool, inner) == "old old made\ndata" and spool.status(inner)["cwd"] == str(project.path)


def test_hydra_app_reads_the_config_of_its_submit_and_its_outputs_are_in_the_project(spool, project):
    pytest.importorskip("hydra")
    app = """if True:
        import hydra
        @hydra.main(version_base=None, config_path="conf", config_name="config")
        def main(config):
            print(config.model.width, config.lr, open(hydra.utils.to_absolute_path("data/set")).read())
            open("result.txt", "w").write(str(config.lr))
        main()"""
    config = "defaults: [{model: small}, _self_]\nlr: 1\nhydra: {job: {chdir: true}}"
    project.write({"app.py": app, "conf/config.yaml": config, "conf/model/small.yaml": "width: 8", "data/set": "data"})
    job = hold(spool, project, "app.py", "lr=2")
    project.write({"conf/model/small.yaml": "width: 512"})
    assert finish(spool, job) == "8 2 data\n"
    (result,) = project.path.glob("outputs/*/*/result.txt")
    assert result.read_text() == "2" and "width: 8" in text_of(result.parent / ".hydra/config.yaml")


def test_project_over_the_cap_is_refused_with_its_largest_files(spool, project):
    for name, size in {"model.bin": 90 << 20, "src/more.bin": 30 << 20}.items():
        os.truncate(write(project / name, ""), size)
    for flags in ([], ["--dry-run"]):
        said = spool.ctl("submit", *flags, "--snapshot", "train.py", cwd=project.path, code=1).stderr
        assert "may take 100M; its largest files are model.bin (90M), src/more.bin (30M). Add data" in said
    spool.ctl("submit", "--dry-run", "--snapshot=1G", "train.py", cwd=project.path)
    project.write({f"images/{number}": "" for number in range(40)})
    said = spool.ctl("submit", "--snapshot=50K", "train.py", cwd=project.path, code=1).stderr
    assert "most of its files are in images/ (40)" in said
    assert os.listdir(spool.inbox) == [] == spool.jobs()


def test_job_that_cannot_have_a_snapshot_is_refused_unless_that_is_only_a_default(spool, project):
    def refusal(*words, **run):
        return spool.ctl("submit", "--snapshot", *words, "--", "/bin/true", code=1, **run).stderr

    assert "is not in one; run `git init`" in refusal()
    assert "git cannot be run" in refusal(cwd=project.path, env={"PATH": "/nowhere"})
    assert "does not work with dask" in refusal("--dask", "lab", cwd=project.path)
    assert "snapshot is for spoolctl submit" in spool.run("job.toml", 'command = "true"\nsnapshot = true')["reason"]
    env = {"XDG_CONFIG_HOME": str(write(spool.scratch / "config", {"spooler": {"defaults.toml": "snapshot = true"}}))}
    assert "snapshot" not in spool.final(spool.submit("--", "true", env=env))
    assert spool.final(spool.submit("train.py", env=env, cwd=project.path))["snapshot"] == str(project.path)
    assert "snapshot" not in spool.final(spool.submit("--snapshot=false", "train.py", env=env, cwd=project.path))


def test_damaged_snapshot_fails_the_job_and_runs_nothing(spool, project):
    job = hold(spool, project, "train.py")
    (pack := spool.folder(job) / ".snapshot-0").chmod(0o600)
    os.truncate(pack, 3)
    spool.ctl("release", job)
    assert spool.final(job)["reason"] == "cannot unpack its snapshot: .snapshot-0 is cut short"
    assert os.listdir(spool.boxes.copies) == []
