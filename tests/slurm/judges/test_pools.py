"""dask-jobqueue's SLURMCluster and Parsl's SlurmProvider scale up, compute, and leave no job behind."""

import json
import os

from harness import LIVE

# Each program ends by printing its answers, and the addresses on which it and its jobs listen.
LISTENING = """
import json, os, psutil

def report(answers):
    spools = {p.pid: (p.info["environ"] or {}).get("SPOOL_DIR") for p in psutil.process_iter(["environ"])}
    pids = {pid for pid, spool in spools.items() if spool == os.environ["SPOOL_DIR"]}
    pids |= {child.pid for child in psutil.Process().children(recursive=True)}
    hosts = {c.laddr.ip for c in psutil.net_connections("tcp") if c.status == "LISTEN" and c.pid in pids}
    hosts = {host.removeprefix("::ffff:") for host in hosts}
    print(json.dumps({"answers": answers, "hosts": sorted(hosts)}))
"""
DASK = """
from dask_jobqueue import SLURMCluster
from distributed import Client

if __name__ == "__main__":
    with SLURMCluster(
        cores=1, memory="1GB", walltime="00:10:00", log_directory="logs", nanny=False,
        scheduler_options={"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"},
        worker_extra_args=["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
    ) as cluster, Client(cluster) as client:
        cluster.scale(jobs=2)
        client.wait_for_workers(2)
        jobs = sorted(client.run(lambda: os.environ["SLURM_JOB_ID"]).values())
        report([jobs, client.submit(sum, client.map(lambda x: x * x, range(10))).result()])
"""
PARSL = """
import parsl, time
from parsl.executors import HighThroughputExecutor
from parsl.launchers import SrunLauncher
from parsl.providers import SlurmProvider

@parsl.python_app
def meet(x):
    import os, pathlib, time
    pathlib.Path(f"began-{x}").touch()
    while len(list(pathlib.Path().glob("began-*"))) < 2:
        time.sleep(0.05)
    return os.environ["SLURM_JOB_ID"], x * x

if __name__ == "__main__":
    provider = SlurmProvider(init_blocks=0, max_blocks=2, exclusive=False, launcher=SrunLauncher())
    executor = HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=1, provider=provider)
    with parsl.load(parsl.Config(executors=[executor], strategy_period=0.5)):
        jobs, squares = zip(*[future.result() for future in [meet(3), meet(4)]])
        states = [status.state.name for status in provider.status(jobs)]
        report([sorted(jobs), sum(squares), states])
"""


def answers_of(slurm, python, program):
    (slurm.cwd / "main.py").write_text(LISTENING + program)
    path = f"{os.path.dirname(python)}:{slurm.spool.env['PATH']}"
    report = json.loads(slurm.out(python, "main.py", env={"PATH": path}).splitlines()[-1])
    assert report["hosts"] == ["127.0.0.1"]
    jobs = slurm.spool.jobs()
    assert len(jobs) == 2
    assert all(job["state"] not in LIVE or job["reason_code"] == "stopping" for job in jobs)
    for job in jobs:
        slurm.spool.final(job["id"])
    assert slurm.out("squeue", "-h") == ""
    return report["answers"]


def test_dask_jobqueue(slurm, judges_python):
    assert answers_of(slurm, judges_python, DASK) == [["1", "2"], 285]
    assert slurm.spool.status(1)["request"] == {"cpus": 1, "mem": 954 << 20, "gpus": 0, "time": 600}
    assert "Start worker at" in (slurm.cwd / "logs/dask-worker-1.err").read_text()


def test_parsl(slurm, judges_python):
    assert answers_of(slurm, judges_python, PARSL) == [["1", "2"], 25, ["RUNNING", "RUNNING"]]
