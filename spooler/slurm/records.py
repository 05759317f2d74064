"""The records that ``scontrol show`` prints. They have those of Slurm's keys that mean something here."""

import re
import time

from spooler.client.spool_client import SpoolClient
from spooler.model.slurm_job import CLUSTER, PARTITION
from spooler.model.sweep import MAX_TASKS
from spooler.model.text import printable
from spooler.slurm import targets, values
from spooler.slurm.node import Node
from spooler.slurm.rows import MIN_JOB_AGE, Row
from spooler.slurm.values import NULL, node_name

Record = list[dict[str, object]]
"""Lines of keys and values. A value of None leaves its key out."""


def text_of(record: Record, is_one_line: bool) -> str:
    pairs = ([f"{key}={_escaped(str(value))}" for key, value in line.items() if value is not None] for line in record)
    lines = [" ".join(line) for line in pairs if line]
    return " ".join(lines) if is_one_line else "\n   ".join(lines) + "\n"


def _escaped(text: str) -> str:
    """Keeps a job's name, such as ``a JobState=FAILED``, from passing for a pair. Slurm's keys start with a capital."""
    return re.sub(r"((?:^| )[A-Z][\w/:]*[a-z][\w/:]*)=", r"\1\\x3d", printable(text))


def of_job(row: Row, client: SpoolClient) -> Record:
    job, asked, request = row.job, row.asked, row.job.request
    array = {"ArrayJobId": job.id, "ArrayTaskId": row.tasks, "ArrayTaskThrottle": job.at_once} if row.tasks else {}
    stdout, stderr = row.log_files(client)
    return [
        {"JobId": row.raw_id, **array, "JobName": job.name},
        {"UserId": f"{job.user}({targets.uid_of(job.user)})"},
        {"Priority": job.priority, "Account": asked.account or NULL, "QOS": "normal"},
        {"JobState": row.state, "Reason": row.reason, "Dependency": row.dependency or NULL},
        {
            "Requeue": int(asked.requeue is not False and not job.interactive),
            "Restarts": job.attempt - 1,
            "BatchFlag": int(not job.interactive),
            "ExitCode": row.exit_code,
        },
        {"RunTime": values.duration(row.elapsed), "TimeLimit": values.duration(request.time)},
        {"SubmitTime": values.moment(job.submitted, "Unknown")},
        {"StartTime": values.moment(row.started, "Unknown"), "EndTime": values.moment(row.end, "Unknown")},
        {"Partition": PARTITION},
        {"NodeList": row.node},
        {"BatchHost": row.node or None},
        {"NumNodes": 1, "NumCPUs": request.cpus, "NumTasks": asked.tasks or 1, "CPUs/Task": row.cpus_per_task},
        {"TRES": ",".join(values.resources(request))},
        {"MinCPUsNode": request.cpus, "MinMemoryNode": values.memory(request.mem)},
        {"Command": row.command or NULL},
        {"WorkDir": job.cwd or NULL},
        {"Comment": asked.comment or None},
        {"StdErr": stderr},
        {"StdOut": stdout},
        {"TresPerNode": f"gres:gpu:{request.gpus}" if request.gpus else None},
    ]


def of_node(node: Node) -> Record:
    state = {"draining": "MIXED+DRAIN", "drained": "IDLE+DRAIN"}.get(node.state, node.state.upper())
    return [
        {"NodeName": node_name()},
        {"CPUAlloc": node.cpus(booked=True), "CPUEfctv": node.cpus(), "CPUTot": node.cpus()},
        {"Gres": node.gres()},
        {"NodeHostName": node_name()},
        {"RealMemory": node.megabytes(), "AllocMem": node.megabytes(booked=True)},
        {"State": state},
        {"Partitions": PARTITION},
        {"Reason": node.reason or None},
    ]


def of_partition(node: Node) -> Record:
    load = node.load
    return [
        {"PartitionName": PARTITION},
        {"Default": "YES"},
        {"DefaultTime": load and (values.duration(load.default_time) if load.default_time else "NONE")},
        {"MaxNodes": 1, "MaxTime": load and values.duration(load.max_time)},
        {"Nodes": node_name()},
        {"State": "UP" if load else "DOWN", "TotalCPUs": node.cpus(), "TotalNodes": 1},
    ]


def config() -> str:
    """Returns the settings that programs look for. None of them needs the daemon."""
    settings = {
        "AccountingStorageType": "accounting_storage/slurmdbd",  # which tells programs that sacct works
        "ClusterName": CLUSTER,
        "MaxArraySize": MAX_TASKS,
        "MinJobAge": f"{MIN_JOB_AGE} sec",
        "SlurmctldHost[0]": node_name(),
    }
    lines = (f"{key:23} = {value}" for key, value in settings.items())
    return "\n".join((f"Configuration data as of {values.moment(time.time(), '')}", *lines))


def controller(node: Node) -> str:
    return f"Slurmctld(primary) at {node_name()} is {'UP' if node.load else 'DOWN'}"
