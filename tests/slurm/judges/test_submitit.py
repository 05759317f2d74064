"""submitit and Hydra's launcher for it, unchanged, on Slurm's commands."""

import json
import textwrap

from harness import text_of, write

START = """
import json, os, time, submitit
executor = submitit.AutoExecutor(folder="logs/%j")
assert executor.cluster == "slurm"
executor.update_parameters(timeout_min=5)
def until(condition):
    while not condition():
        time.sleep(0.1)
"""


def answer_of(slurm, python, code):
    """Runs a user's program, and returns what it prints last, as JSON."""
    program = write(slurm.cwd / "program.py", START + textwrap.dedent(code))
    return json.loads(slurm.out(python, program, timeout=110).splitlines()[-1])


def test_a_call_and_an_array_give_their_results(slurm, judges_python):
    code = """
        executor.update_parameters(mem_gb=1, cpus_per_task=1, slurm_array_parallelism=2, name="squares")
        one = executor.submit(lambda: print("hello") or submitit.JobEnvironment().job_id)
        many = executor.map_array(pow, [2, 3, 4], [2, 2, 2])
        print(json.dumps([one.result(), "hello" in one.stdout(), [(job.job_id, job.result()) for job in many]]))
    """
    assert answer_of(slurm, judges_python, code) == ["1", True, [["2_0", 4], ["2_1", 9], ["2_2", 16]]]


def test_a_failure_brings_its_traceback_and_a_cancel_ends_the_job(slurm, judges_python):
    code = """
        failing = executor.submit(lambda: 1 / 0)
        sleeping = executor.submit(lambda: open("began", "w") and time.sleep(600))
        error = failing.exception()
        until(lambda: os.path.exists("began"))
        sleeping.cancel()
        until(lambda: failing.get_info(mode="force")["State"] == "FAILED")
        print(json.dumps([type(error).__name__, "ZeroDivisionError" in str(error)]))
    """
    assert answer_of(slurm, judges_python, code) == ["FailedJobError", True]
    slurm.spool.when(2, reason_code="stopping")
    slurm.spool.kill(2, grace=0)  # submitit outlives TERM, and would take its whole grace
    assert slurm.spool.final(2)["state"] == "cancelled"
    assert slurm.out("sacct", "-nXP", "-j2", "-oState") == "CANCELLED\n"


def test_two_tasks_on_a_node_each_give_a_result(slurm, judges_python):
    code = """
        def place():
            found = submitit.JobEnvironment()
            print("rank", found.global_rank)
            return found.global_rank, found.local_rank, found.num_tasks
        executor.update_parameters(tasks_per_node=2)
        job = executor.submit(place)
        print(json.dumps([job.results(), "rank 1" in job.task(1).stdout(), "rank 1" in job.task(0).stdout()]))
    """
    assert answer_of(slurm, judges_python, code) == [[[0, 0, 2], [1, 1, 2]], True, False]


def test_at_its_time_limit_a_call_is_saved_requeued_and_finished(slurm, judges_python):
    code = """
        class Counter:
            count = 0
            def __call__(self):
                self.count += 1
                if self.count == 1:
                    os.system("scontrol update JobId=$SLURM_JOB_ID TimeLimit=1")  # brings the signal forward
                    time.sleep(600)
                return self.count, os.environ["SLURM_RESTART_COUNT"]
            def checkpoint(self):
                return submitit.helpers.DelayedSubmission(self)
        job = executor.submit(Counter())
        print(json.dumps(job.result()))
    """
    assert answer_of(slurm, judges_python, code) == [2, "1"]
    assert slurm.spool.final(1).items() >= {"state": "completed", "attempt": 2}.items()
    assert "this job is timed-out" in text_of(slurm.cwd / "logs/1/1_0_log.err")


APP = """
import pathlib, hydra
@hydra.main(version_base=None)
def main(config):
    folder = pathlib.Path(hydra.core.hydra_config.HydraConfig.get().runtime.output_dir)
    (folder / "result").write_text(str(config.x ** 2))
if __name__ == "__main__":
    main()
"""


def test_a_hydra_multirun_gives_each_run_its_own_folder_and_result(slurm, judges_python):
    app = write(slurm.cwd / "app.py", APP)
    words = "--multirun", "hydra/launcher=submitit_slurm", "hydra.sweep.dir=runs", "+x=1,2,3,4"
    slurm.run(judges_python, app, *words, timeout=110)
    assert [text_of(slurm.cwd / f"runs/{run}/result") for run in range(4)] == ["1", "4", "9", "16"]
    assert slurm.spool.final(1)["tasks"] == {"completed": 4}
