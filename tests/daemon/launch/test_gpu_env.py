"""The variables of a GPU job, and what is said when a user's own choice of cards is overruled."""

import os

import pytest

from gpu_lab import cards_of, job, notices
from harness import SPOOLCTL, bundle
from nvml import G

UUIDS = [f"GPU-0000000{number}-0000-0000-0000-000000000000" for number in (1, 2)]
MEMORY = "echo $TF_FORCE_GPU_ALLOW_GROWTH,$XLA_PYTHON_CLIENT_PREALLOCATE,$XLA_PYTHON_CLIENT_MEM_FRACTION"


def test_gpu_job_gets_its_cards_uuids(driver, idle):
    spool = idle.start()
    assert spool.stdout(spool.run("both.sh", "#SPOOL --gpus 2\necho $SPOOL_GPU_UUIDS")) == ",".join(UUIDS) + "\n"
    spool.pids(job(spool, "first", "--gpus 1"))
    assert spool.result(spool.call(os.getenv, "SPOOL_GPU_UUIDS", options="gpus = 1")) == UUIDS[1]
    assert spool.result(spool.call(os.getenv, "SPOOL_GPU_UUIDS")) is None


@pytest.mark.parametrize(
    ("flags", "env", "expected"),
    [
        ("--gpu-mem 9G", {}, "true,false,0.500"),
        ("--gpu-mem 1G", {}, "true,false,0.031"),
        ("--gpus 1", {}, ",,"),
        ("--gpu-mem 9G --env XLA_PYTHON_CLIENT_MEM_FRACTION=.2", {}, "true,false,.2"),
        ("--gpu-mem 9G", {"TF_FORCE_GPU_ALLOW_GROWTH": "0", "XLA_PYTHON_CLIENT_PREALLOCATE": "1"}, "0,1,0.500"),
        ("--gpu-mem 9G", {"XLA_CLIENT_MEM_FRACTION": ".2"}, "true,false,"),
    ],
)
def test_jax_and_tensorflow_are_kept_within_the_booking_unless_the_user_chose(driver, idle, flags, env, expected):
    spool = idle.start()
    assert spool.stdout(spool.final(spool.submit(*flags.split(), "--command", MEMORY, env=env))) == f"{expected}\n"


def test_functions_that_share_a_launcher_each_get_their_own_variables(driver, idle):
    spool, call = idle.start(), bundle(os.getenv, "XLA_PYTHON_CLIENT_MEM_FRACTION")
    options = ('gpu_mem = "9G"', 'gpu_mem = "5G"', "gpus = 1")
    assert [spool.result(spool.run("call", call | {"job.toml": each})) for each in options] == ["0.500", "0.250", None]


def test_job_submitted_from_a_gpu_job_inherits_nothing_of_its_cards(driver, idle):
    spool = idle.start()
    inner = "; ".join(f"{SPOOLCTL} submit {flags} --command '{MEMORY}'" for flags in ("--gpu-mem 5G", "--gpus 1", ""))
    assert spool.stderr(spool.run("outer.sh", f"#SPOOL --gpu-mem 9G\n{inner}")) == ""
    assert [spool.stdout(spool.final(number)) for number in (2, 3, 4)] == ["true,false,0.250\n", ",,\n", ",,\n"]


@pytest.mark.parametrize("value", ["2,3", "GPU-00000003,GPU-00000004"])
def test_daemon_that_was_started_with_some_cards_says_how_to_keep_to_them(driver, idle, value):
    driver.set(cards=[(16 * G, 0, 0)] * 4)
    idle.env["CUDA_VISIBLE_DEVICES"] = value
    advice = f"write gpus = [2, 3] under [capacity] in {idle.layout.settings}"
    assert advice in idle.ctl("start").stderr
    submitted = idle.ctl("submit", "--gpus", 1, "--", "true").stderr
    assert advice in submitted and submitted.count("\n") == 1
    assert advice in idle.ctl("status").stdout and advice in idle.log("err.log")
    assert [advice in problem for problem in idle.ask("doctor")["problems"]] == [True]
    idle.configure(capacity="gpus = [2, 3]").reload()
    assert (cards_of(idle, job(idle, "a", "--gpus 1")), notices(idle)) == ("2", [])
    assert idle.ctl("submit", "--gpus", 1, "--", "true").stderr == ""


@pytest.mark.parametrize(
    ("flags", "exported", "said"),
    [
        ("--gpus 1 --env CUDA_VISIBLE_DEVICES=1", None, "--env CUDA_VISIBLE_DEVICES has no effect"),
        ("--gpus 1 --env CUDA_VISIBLE_DEVICES=", None, "--env CUDA_VISIBLE_DEVICES has no effect"),
        ("--env CUDA_VISIBLE_DEVICES=1", None, "--env CUDA_VISIBLE_DEVICES has no effect"),
        ("--gpus 1", "1", "the job may get any of the spool's GPUs"),
        ("", "1", "the job sees no GPU unless it asks with --gpus N"),
        ("--env CUDA_VISIBLE_DEVICES=", "1", None),
        ("--gpus 1", "0,1", None),
        ("", "", None),
    ],
)
def test_choice_of_cards_that_is_overruled_gets_a_note(driver, idle, flags, exported, said):
    spool, env = idle.start(), {} if exported is None else {"CUDA_VISIBLE_DEVICES": exported}
    warnings = spool.ctl("submit", *flags.split(), "--", "true", env=env).stderr.splitlines()
    assert (
        [said in line for line in warnings]
        == [said in note for note in spool.status(1)["notes"]]
        == [True] * bool(said)
    )


def test_drop_that_chooses_cards_gets_the_note_too(spool):
    for name, drop in (
        ("a.sh", "#SPOOL --env CUDA_VISIBLE_DEVICES=1\ntrue"),
        ("call", bundle(abs, 1) | {"job.toml": 'env = {CUDA_VISIBLE_DEVICES = "1"}'}),
    ):
        assert ["has no effect" in note for note in spool.run(name, drop)["notes"]] == [True]
