"""The rows of ``spoolctl doctor`` on container programs, for those that are installed."""

import os
import shutil

_GUIDE = "see docs/guides/containers.md"
_ADVICE = {
    "docker": (
        "its containers are children of dockerd, so they escape every limit and can outlive their job, and --gpus "
        f"""device=N means the physical card; write --gpus "\\"device=$SPOOL_GPU_UUIDS\\""; {_GUIDE}"""
    ),
    "podman": (
        "its containers leave the job if they get a cgroup of their own; write podman --cgroup-manager=cgroupfs run "
        f"--cgroups=disabled, with --device nvidia.com/gpu=UUID for each of $SPOOL_GPU_UUIDS; {_GUIDE}"
    ),
    "apptainer": (
        "its containers stay in the job; for GPUs, write apptainer exec --nv, and with --cleanenv also pass on "
        f"CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER; {_GUIDE}"
    ),
}


def container_rows() -> list[tuple[str, str]]:
    path = os.pathsep.join([*os.get_exec_path(), "/snap/bin"])  # Ubuntu's Docker, which a service's PATH may lack
    return [(program, advice) for program, advice in _ADVICE.items() if shutil.which(program, path=path)]
