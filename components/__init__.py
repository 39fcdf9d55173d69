"""TorchX components. They only set variables and wrap TorchX's own `dist.ddp`."""

from typing import Dict, List, Optional

import torchx
from torchx import specs
from torchx.components import dist


def ddp(
    *script_args: str,
    script: Optional[str] = None,
    m: Optional[str] = None,
    image: str = torchx.IMAGE,
    name: str = "/",
    h: Optional[str] = None,
    cpu: int = 2,
    gpu: int = 0,
    memMB: int = 1024,
    j: str = "1x2",
    env: Optional[Dict[str, str]] = None,
    max_retries: int = 0,
    rdzv_port: int = 29500,
    rdzv_backend: str = "c10d",
    mounts: Optional[List[str]] = None,
    debug: bool = False,
    tee: int = 3,
    dir: Optional[str] = None,
    level: Optional[str] = None,
    console: Optional[str] = None,
    stall_seconds: Optional[str] = None,
    max_bytes: Optional[str] = None,
    exit_seconds: Optional[str] = None,
) -> specs.AppDef:
    """dist.ddp with distlog on. The image must have torch-distlog installed.

    Args:
        script_args: arguments for the script or module
        script: the script to run
        m: the module to run, in place of a script
        image: the container image
        name: {experiment}/{run}; the run's part also names the distlog run
        h: a named resource, which outranks cpu, gpu and memMB
        cpu: CPUs for each node
        gpu: GPUs for each node
        memMB: host memory for each node, in MB
        j: [{min_nodes}:]{nodes}x{processes on each}
        env: more variables, as A=1,B=2; DISTLOG_* ones work here too
        max_retries: how often the scheduler may restart the job
        rdzv_port: the rendezvous port on rank 0's host, used with several nodes
        rdzv_backend: c10d or static
        mounts: such as type=bind,src=/host,dst=/job
        debug: set torch's debug variables
        tee: what torchrun tees to files: 0 nothing, 1 stdout, 2 stderr, 3 both
        dir: where runs are kept (DISTLOG_DIR)
        level: the lowest log level that is recorded (DISTLOG_LEVEL)
        console: plain, or merged for one stream of all ranks (DISTLOG_CONSOLE)
        stall_seconds: how long without progress counts as a hang (DISTLOG_STALL_SECONDS)
        max_bytes: the size limit of a run, such as 2GiB (DISTLOG_MAX_BYTES)
        exit_seconds: the longest that distlog may delay the exit (DISTLOG_EXIT_SECONDS)
    """
    settings = {
        "NAME": name.rpartition("/")[2],
        "DIR": dir,
        "LEVEL": level,
        "CONSOLE": console,
        "STALL_SECONDS": stall_seconds,
        "MAX_BYTES": max_bytes,
        "EXIT_SECONDS": exit_seconds,
    }
    chosen = {f"DISTLOG_{key}": value for key, value in settings.items() if value}
    return dist.ddp(
        *script_args,
        script=script,
        m=m,
        image=image,
        name=name,
        h=h,
        cpu=cpu,
        gpu=gpu,
        memMB=memMB,
        j=j,
        env={"DISTLOG": "1", **(env or {}), **chosen},
        max_retries=max_retries,
        rdzv_port=rdzv_port,
        rdzv_backend=rdzv_backend,
        mounts=mounts,
        debug=debug,
        tee=tee,
    )
