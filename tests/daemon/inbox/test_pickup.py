import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from harness import bundle, needs_no_root, needs_root, until, write
from spooler.model.layout import own_name

SFTP_SERVER = next(
    (p for p in ("/usr/lib/openssh/sftp-server", "/usr/libexec/openssh/sftp-server") if Path(p).exists()), None
)


def let_a_copied_drop_pass(spool):
    """Proves that the settling time has gone by, and that what waits holds up nothing else."""
    write(spool.inbox / "witness.sh", "true")
    assert spool.final("witness.sh")["state"] == "completed"


def test_all_four_kinds_of_drop_run(spool):
    assert spool.result(spool.run("function", bundle(pow, 2, 10))) == 1024
    assert spool.stdout(spool.run("folder", {"job.toml": 'command = ["cat", "data"]', "data": "one"})) == "one"
    assert spool.stdout(spool.run("alone.toml", 'command = "echo $((1 + 1))"')) == "2\n"
    assert spool.stdout(spool.run("script.sh", "[[ -n $BASH_VERSION ]] && echo three")) == "three\n"
    assert spool.stdout(spool.run("script.py", "import sys; print(sys.executable)")) == f"{sys.executable}\n"
    assert spool.stdout(spool.run("0042", "#!/bin/cat\nfour")) == "#!/bin/cat\nfour"
    assert os.listdir(spool.inbox) == []
    assert sorted(os.listdir(spool.outbox / "folder")) == [
        "data",
        "job.toml",
        "status.json",
        "stderr.log",
        "stdout.log",
    ]


def test_status_file_has_the_contracts_fields(spool):
    status = spool.on_disk(spool.run("train.sh", "exit 7"))
    contract = {"format": 1, "id": 1, "name": "train.sh", "state": "failed", "reason": "exit code 7"}
    contract |= {"reason_code": "exit_code", "exit_code": 7, "signal": None, "attempt": 1}
    contract |= {"request": {"cpus": 1, "mem": None, "gpus": 0, "time": None}}
    assert contract.items() <= status.items()
    assert status["submitted"] <= status["started"] <= status["ended"]
    assert len(status["allocation"]["cpus"]) == 1
    assert status["usage"]["peak_mem"] > 0
    assert os.readlink(spool.outbox / "train.sh") == "train.sh@1"


def test_renamed_drops_do_not_wait_to_settle(idle):
    spool = idle.configure(settle=3600).start()
    assert spool.run("hidden-first.sh", "true")["state"] == "completed"
    write(spool.scratch / "moved", bundle(abs, -1)).rename(spool.inbox / "moved")
    assert spool.result(spool.final("moved")) == 1
    write(spool.inbox / "copied.sh", "true")
    waiting = spool.when("copied.sh", reason="waiting until nothing in it has changed for 1h")
    assert (waiting["state"], waiting["id"]) == ("incomplete", None)


@pytest.mark.parametrize("path", ["job.sh", "job/deep/data"])
def test_drop_waits_while_a_writer_has_a_file_open(spool, path):
    name = Path(path).parts[0]
    (spool.inbox / path).parent.mkdir(parents=True, exist_ok=True)
    with open(spool.inbox / path, "w") as file:
        print("echo first", file=file, flush=True)
        if name == "job":
            write(spool.inbox / "job/job.toml", 'command = "sh deep/data"')
        let_a_copied_drop_pass(spool)
        assert "is open for writing" in spool.when(name, state="incomplete")["reason"]
        print("echo second", file=file)
    assert spool.stdout(spool.final(name)) == "first\nsecond\n"


def test_bundle_waits_for_its_argument_and_its_listed_files(spool):
    files = bundle(os.path.getsize, "data/big")
    write(spool.inbox / "late", {"function": files["function"], "job.toml": 'files = ["data/big"]'})
    let_a_copied_drop_pass(spool)
    spool.when("late", state="incomplete", reason="argument is missing")
    write(spool.inbox / "late/argument", files["argument"])
    spool.when("late", state="incomplete", reason="data/big, which files lists, is missing")
    write(spool.inbox / "late/data", {"big": "12345"})
    assert spool.result(spool.final("late")) == 5


@pytest.mark.parametrize("tool", ["cp", "rsync", "scp"])
def test_slow_copy_runs_only_when_whole(idle, tool):
    if not shutil.which(tool) or (tool == "scp" and not SFTP_SERVER):
        pytest.skip(f"needs {tool}" + (" and an sftp-server" if tool == "scp" else ""))
    if tool == "scp" and own_name().isdecimal():
        pytest.skip("scp needs a uid that has an account")
    spool = idle.configure(settle=1).start()
    data = {f"part{number}": os.urandom(50_000) for number in range(60)}
    source = write(spool.scratch / "big", {"job.toml": 'command = "cat z/* | wc -c"', "z": data})
    command = {
        "cp": ["cp", "-r", source, spool.inbox],
        "rsync": ["rsync", "-a", "--bwlimit=1000", source, spool.inbox],
        "scp": ["scp", "-qr", "-l", "8000", "-D", SFTP_SERVER, source, f"local:{spool.inbox}"],  # -D: no network
    }[tool]
    subprocess.run(command, check=True)
    assert spool.stdout(spool.final("big")) == "3000000\n"
    assert len(spool.jobs()) == 1


def test_drops_made_while_the_daemon_was_down_run_in_order_of_arrival(idle):
    names = ["c.sh", "a.sh", "b.sh"]
    newest = 0
    for name in names:
        path = idle.inbox / idle.drop(name, "true")
        until(lambda path=path, newest=newest: path.touch() or path.stat().st_ctime_ns > newest)
        newest = path.stat().st_ctime_ns
    idle.configure(settle=0).start()
    assert [(status["id"], status["state"]) for status in map(idle.final, names)] == [
        (n, "completed") for n in (1, 2, 3)
    ]


def test_editor_files_and_partial_downloads_are_left_alone(spool):
    names = [".a.sh.swp", "a.sh.swp", "a.sh~", "#a.sh#", ".#a.sh", "a.sh.bak", "a.sh.part", "a.sh.crdownload", "a.tmp"]
    for name in names:
        spool.drop(name, "#!/bin/sh\ntrue")
    let_a_copied_drop_pass(spool)
    assert sorted(os.listdir(spool.inbox)) == sorted(names)
    assert [job["name"] for job in spool.jobs()] == ["witness.sh"]


def test_name_dropped_again_keeps_the_first_result_and_never_shows_it_for_the_second(spool):
    first = spool.run("job", bundle(abs, -1))
    files = bundle(abs, -2)
    write(spool.inbox / "job", {"function": files["function"]})
    assert "no result yet" in spool.ctl("result", "job", code=1).stderr
    assert not os.path.lexists(spool.outbox / "job")
    write(spool.inbox / "job/argument", files["argument"])
    second = spool.final("job")
    assert (spool.result(first), spool.result(second)) == (1, 2)
    assert os.readlink(spool.outbox / "job") == "job@2"


def test_name_option_of_a_waiting_drop_hides_the_earlier_job_too(idle):
    spool = idle.configure(settle=3600).start()
    spool.run("a.sh", "#SPOOL --name fit\necho old")
    write(spool.inbox / "a.sh", "#SPOOL --name fit\necho new")
    spool.when("fit", state="incomplete", drop="a.sh")
    assert not os.path.lexists(spool.outbox / "fit")
    spool.end()
    assert "no result yet" in spool.ctl("result", "fit", code=1).stderr


def test_link_comes_back_when_the_second_drop_is_withdrawn(spool):
    spool.run("job", bundle(abs, -1))
    (spool.inbox / "job").mkdir()
    until(lambda: not os.path.lexists(spool.outbox / "job"))
    spool.crash()
    spool.start().when("job", state="incomplete")
    (spool.inbox / "job").rmdir()
    until(lambda: os.path.lexists(spool.outbox / "job"))
    assert os.readlink(spool.outbox / "job") == "job@1"


def test_finished_folder_dropped_again_has_its_old_result_moved_aside(spool):
    first = spool.run("job", bundle(abs, -1))
    again = shutil.copytree(spool.folder(first), spool.scratch / "again")
    write(again / "function", bundle(os._exit)["function"])
    again.rename(spool.inbox / "job")
    second = spool.final("job")
    assert second["state"] == "failed"
    assert not (spool.folder(second) / "result").exists()
    assert (spool.folder(second) / "result.dropped").read_bytes() == (spool.folder(first) / "result").read_bytes()
    assert "the drop's own result was moved aside" in second["notes"]


def test_script_may_have_a_name_that_the_folder_needs(spool):
    assert spool.stdout(spool.run("status.json", "#!/bin/sh\necho ran")) == "ran\n"


@pytest.mark.parametrize(
    ("name", "on_disk"),
    [
        ("two words é.sh", "two words é.sh"),
        ("me@lab\n\x1b[31m.sh", "me_lab__[31m.sh"),
        ("-rf.sh", "-rf.sh"),
        ("é" * 126 + ".sh", "é" * 100),
        (os.fsdecode(b"caf\xe9.sh"), os.fsdecode(b"caf\xe9.sh")),
    ],
    ids=["spaces", "controls", "dash", "long", "latin-1"],
)
def test_any_name_works(spool, name, on_disk):
    status = spool.run(name, "echo ran")
    assert spool.on_disk(status)["name"] == name
    assert (spool.outbox / f"{on_disk}@1/stdout.log").read_text() == "ran\n"
    assert len(spool.ctl("status").stdout.splitlines()) == 2
    assert "\x1b" not in spool.ctl("status", 1).stdout + spool.log()


def test_name_option_cannot_lead_out_of_the_outbox(spool):
    assert spool.folder(spool.run("a.toml", 'command = "true"\nname = "../../x"')) == spool.outbox / "_._.._x@1"


SUBMISSION = '{"format": 1, "environment": "", "umask": 18, "interpreter": "", "options": %s, "script": %s}'
BAD_DROPS = {
    "notes.txt": ("hello", "notes.txt is not a job"),
    "empty.sh": ("", "empty.sh is empty"),
    "broken.toml": ("command = ", "broken.toml is not valid TOML"),
    "binary.toml": (bytes(range(128, 256)), "line 1 is not UTF-8"),
    "deep.toml": ("a = " + "[" * 5000, "deep.toml is"),
    "aimless.toml": ("cpus = 1", "aimless.toml has no command"),
    "typo.toml": ('comand = "true"', 'unknown option "comand"; did you mean command?'),
    "count.toml": ('command = "true"\ncpus = "many"', 'count.toml: cpus = "many" is not a whole number'),
    "wide.toml": ('command = "true"\ncpus = 3', "asks for 3 CPUs, and the spool has 2"),
    "header.sh": ("#!/bin/sh\n#SPOOL --cpu 2\ntrue", 'header.sh, line 2: unknown option "cpu"; did you mean cpus?'),
    "half": ({"function": "x"}, "argument is missing"),
    "nothing": ({"data": "x"}, "neither function and argument nor a job.toml"),
    "both": ({"function": "x", "argument": "x", "job.toml": 'command = "true"'}, "both a function and"),
    "dotted.toml": ('a."b".' * 2000 + "c = 1", "dotted.toml is nested too deeply"),
    "torn": ({".submission.json": SUBMISSION % ('{"name": "x\\ud800", "command": "true"}', "[]")}, "half of a Unicode"),
    "torn-script": ({".submission.json": SUBMISSION % ("{}", '["x\\ud800"]')}, "half of a Unicode"),
    "forged": ({"job.toml": 'command = "true"', ".submission.json": "[1"}, ".submission.json is damaged"),
}


def test_bad_drops_are_rejected_with_the_cause_and_keep_their_files(spool):
    for name, (content, cause) in BAD_DROPS.items():
        status = spool.run(name, content)
        assert spool.on_disk(status)["state"] == "rejected"
        assert cause in status["reason"]
        kept = content if isinstance(content, dict) else {name: content}
        for file in kept:
            assert (spool.folder(status) / file).read_bytes() == write(spool.scratch / "same", kept[file]).read_bytes()
    assert spool.status("wide.toml")["request"]["cpus"] == 3
    assert spool.run("good.sh", "true")["state"] == "completed"


def test_links_fifos_and_sockets_are_rejected_without_a_hang(spool, monkeypatch):
    (spool.inbox / "link.sh").symlink_to(write(spool.scratch / "real.sh", "true"))
    os.mkfifo(spool.inbox / "fifo.sh")
    (spool.inbox / "bundle").mkdir()
    os.mkfifo(spool.inbox / "bundle/job.toml")
    monkeypatch.chdir(spool.inbox)
    with socket.socket(socket.AF_UNIX) as bound:
        bound.bind("socket.sh")
    assert "is a symbolic link" in spool.final("link.sh")["reason"]
    assert "neither a file nor a folder" in spool.final("fifo.sh")["reason"]
    assert "neither a file nor a folder" in spool.final("socket.sh")["reason"]
    assert "job.toml is not a regular file" in spool.final("bundle")["reason"]
    assert (spool.scratch / "real.sh").read_text() == "true"


def test_drop_left_incomplete_is_rejected_in_the_end(idle):
    spool = idle.configure(top="abandon_after = 0.5").start()
    write(spool.inbox / "half", {"function": "x"})
    status = spool.final("half")
    assert (status["state"], status["reason"]) == ("rejected", "left incomplete for 0.5s: argument is missing")
    assert (spool.folder(status) / "function").read_text() == "x"


def test_nothing_is_taken_from_an_inbox_that_others_can_write_to(spool):
    spool.inbox.chmod(0o775)
    spool.drop("job.sh", "true")
    assert "chmod go-w" in spool.when("job.sh", reason_code="stuck")["reason"]
    spool.inbox.chmod(0o755)
    assert spool.final("job.sh")["state"] == "completed"


@needs_root
@pytest.mark.parametrize("content", ["touch ran", {"job.toml": 'command = "touch ran"'}], ids=["file", "folder"])
def test_entry_of_another_owner_is_rejected(spool, content):
    os.chown(write(spool.scratch / "theirs.sh", content), 54321, 54321)
    (spool.scratch / "theirs.sh").rename(spool.inbox / "theirs.sh")
    status = spool.final("theirs.sh")
    assert (status["state"], status["started"]) == ("rejected", None)
    assert "belongs to uid 54321" in status["reason"]
    assert spool.folder(status).stat().st_uid == 0


@needs_no_root
def test_unreadable_script_is_rejected(spool):
    write(spool.inbox / "secret.sh", "true").chmod(0)
    assert spool.final("secret.sh")["reason"] == "cannot read secret.sh: Permission denied"


@needs_no_root
def test_status_is_written_to_a_folder_that_its_job_made_read_only(spool):
    assert spool.on_disk(spool.run("job.sh", "chmod -R a-w ."))["state"] == "completed"


def test_copy_of_a_read_only_folder_runs(spool):
    write(spool.inbox / "frozen", {"job.toml": 'command = "echo ran"'}).chmod(0o555)
    assert spool.stdout(spool.final("frozen")) == "ran\n"


def test_inbox_that_is_deleted_comes_back_and_is_watched_again(idle):
    spool = idle.configure(settle=3600).start()
    spool.inbox.rmdir()
    until(spool.inbox.exists)
    count = iter(range(10_000))
    until(lambda: spool.drop(f"{next(count)}.sh", "true") and any(job["id"] for job in spool.jobs()))


def test_burst_of_drops_is_accepted_once_each_in_order(spool):
    names = [spool.drop(f"{number}.toml", 'command = ["true"]') for number in range(150)]
    assert [(status["id"], status["state"]) for status in map(spool.final, names)] == [
        (n, "completed") for n in range(1, 151)
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_script_saved_on_windows_runs_and_is_kept_as_it_was(spool, encoding):
    saved = "#!/bin/sh\r\n#SPOOL --cpus 2\r\nif true; then\r\n echo é\r\nfi\r\n".encode(encoding)
    status = spool.run("job", saved)
    assert (spool.stdout(status), status["request"]["cpus"]) == ("é\n", 2)
    assert (spool.folder(status) / "job").read_bytes() == saved


def test_drop_over_a_stated_limit_is_rejected_whole(idle):
    smaller = "from spooler.daemon import __main__ as m; from spooler.daemon.inbox import completeness; "
    smaller += "completeness.MAX_ENTRIES = 40; m.main(sys.argv[1], False)"
    spool = idle.start((sys.executable, "-c", f"import sys; {smaller}"))
    manifest = {"job.toml": 'command = "true"'}

    def nested(depth):
        return {"d": nested(depth - 1) if depth > 1 else {}}

    assert spool.run("fits", manifest | dict.fromkeys(map(str, range(39)), ""))["state"] == "completed"
    many = spool.run("many", manifest | dict.fromkeys(map(str, range(40)), ""))
    assert (many["state"], many["reason_code"]) == ("rejected", "too_large")
    assert "more than 40 files and folders" in many["reason"]
    assert len(list(spool.folder(many).glob("[0-9]*"))) == 40
    spool.end()
    spool.start()
    assert spool.run("deep", manifest | nested(100))["state"] == "completed"
    assert "nested more than 100 deep" in spool.run("deeper", manifest | nested(101))["reason"]
