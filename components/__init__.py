"""These TorchX components only set variables, and wrap torchrun's and the `distlog` command."""

import shlex
from typing import Dict, List, Optional

import torchx
from torchx import specs
from torchx.components import dist

_MOVE = (
    "import fsspec, os, sys; store, path = fsspec.core.url_to_fs(sys.argv[2]);"
    " store.put_file(sys.argv[1], path); os.remove(sys.argv[1])"
)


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
    metadata: Optional[Dict[str, str]] = None,
    max_retries: int = 0,
    rdzv_port: int = 29500,
    rdzv_backend: str = "c10d",
    rdzv_conf: Optional[str] = None,
    mounts: Optional[List[str]] = None,
    debug: bool = False,
    tee: int = 3,
    dir: Optional[str] = None,
    level: Optional[str] = None,
    console: Optional[str] = None,
    stall_seconds: Optional[str] = None,
    watch: Optional[str] = None,
    watch_every: Optional[str] = None,
    export: Optional[str] = None,
    upload: Optional[str] = None,
    max_bytes: Optional[str] = None,
    exit_seconds: Optional[str] = None,
    disable: Optional[str] = None,
    constraints: Optional[str] = None,
    ids: Optional[str] = None,
    alert: Optional[str] = None,
) -> specs.AppDef:
    """Runs torchrun with distlog on. The image must have torch-distlog installed.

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
        j: [{min_nodes}:]{nodes}x{processes on each}; a bare number is processes on one node
        env: more variables, as A=1,B=2; DISTLOG_* ones work here too
        metadata: what the scheduler is told of the job, as A=1,B=2
        max_retries: how often the scheduler may restart the job
        rdzv_port: the rendezvous port on rank 0's host, used with several nodes
        rdzv_backend: c10d or static
        rdzv_conf: more settings of the rendezvous, such as join_timeout=600,timeout=600
        mounts: such as type=bind,src=/host,dst=/job
        debug: set torch's debug variables
        tee: what torchrun tees to files: 0 nothing, 1 stdout, 2 stderr, 3 both
        dir: where runs are kept (DISTLOG_DIR)
        level: the lowest log level that is recorded (DISTLOG_LEVEL)
        console: plain, or merged for one stream of all ranks (DISTLOG_CONSOLE)
        stall_seconds: how long without progress counts as a hang (DISTLOG_STALL_SECONDS)
        watch: modules whose outputs are summarised, such as sparse.*,over (DISTLOG_WATCH)
        watch_every: summarise them at every n-th step (DISTLOG_WATCH_EVERY)
        export: exporters to run at the end, such as perfetto,otlp=URL (DISTLOG_EXPORT)
        upload: an fsspec URL that the run is copied to while the job runs (DISTLOG_UPLOAD)
        max_bytes: the size limit of a run, such as 2GiB (DISTLOG_MAX_BYTES)
        exit_seconds: the longest that distlog may delay the exit (DISTLOG_EXIT_SECONDS)
        disable: integrations to leave out, such as torchrec.zch,logs.* (DISTLOG_DISABLE)
        constraints: a file from `distlog replan --save`, for the planner (DISTLOG_CONSTRAINTS)
        ids: 1 to profile every table's ids, or patterns of tables (DISTLOG_IDS)
        alert: a URL or a program that gets findings as they arise (DISTLOG_ALERT)
    """
    settings = {
        "NAME": name.rpartition("/")[2],
        "DIR": dir,
        "LEVEL": level,
        "CONSOLE": console,
        "STALL_SECONDS": stall_seconds,
        "WATCH": watch,
        "WATCH_EVERY": watch_every,
        "EXPORT": export,
        "UPLOAD": upload,
        "MAX_BYTES": max_bytes,
        "EXIT_SECONDS": exit_seconds,
        "DISABLE": disable,
        "CONSTRAINTS": constraints,
        "IDS": ids,
        "ALERT": alert and _without_commas(alert),
    }
    chosen = {f"DISTLOG_{key}": value for key, value in settings.items() if value}
    variables = {"DISTLOG": "1", **(env or {}), **chosen}
    for key in variables.keys() & {
        "DISTLOG_WATCH",
        "DISTLOG_EXPORT",
        "DISTLOG_DISABLE",
        "DISTLOG_IDS",
    }:
        variables[key] = variables[key].replace(",", "+")  # Slurm splits variables at commas
    torchrun = getattr(dist, "torchrun", None) or dist.ddp  # TorchX 0.7 has only the second
    app = torchrun(
        *script_args,
        script=script,
        m=m,
        image=image,
        name=name,
        h=h,
        cpu=cpu,
        gpu=gpu,
        memMB=memMB,
        # With a named host, `dist.torchrun` would take a bare number for the nodes.
        j=f"1x{j}" if j.isdigit() else j,
        env=variables,
        max_retries=max_retries,
        rdzv_port=rdzv_port,
        rdzv_backend=rdzv_backend,
        mounts=mounts,
        debug=debug,
        tee=tee,
    )
    # TorchX 0.7 takes neither of these two, so they are added here on every version.
    app.metadata.update(metadata or {})
    if rdzv_conf is not None:
        [role] = app.roles
        backend = shlex.join(["--rdzv_backend", rdzv_backend])
        configured = f"{backend} --rdzv_conf {shlex.quote(rdzv_conf)}"
        role.args[-1] = role.args[-1].replace(backend, configured, 1)
    return app


def _without_commas(alert: str) -> str:
    """Slurm would cut the variable at a comma. The error leaves out the value, which is secret."""
    if alert.lower().startswith(("http://", "https://")):
        return alert.replace(",", "%2C")
    if "," in alert:
        raise ValueError(
            "--alert names a program with a comma, which Slurm cannot pass on. Put the command"
            " into a script, and name that script."
        )
    return alert


def report(
    run: str,
    output: Optional[str] = None,
    against: Optional[str] = None,
    image: str = torchx.IMAGE,
    name: str = "distlog-report",
    h: Optional[str] = None,
    cpu: int = 2,
    memMB: int = 4096,
    env: Optional[Dict[str, str]] = None,
    mounts: Optional[List[str]] = None,
) -> specs.AppDef:
    """Builds a run's HTML report as a job of its own. The image must have torch-distlog installed.

    Args:
        run: a run's directory or URL, or a directory or URL of runs (then the newest)
        output: the file or URL to write; by default report.html in the run's directory
        against: an earlier run, to add what changed since
        image: the container image
        name: the job's name
        h: a named resource, which outranks cpu and memMB
        cpu: CPUs for the job
        memMB: host memory for the job, in MB
        env: variables, as A=1,B=2, such as the store's credentials
        mounts: such as type=bind,src=/host,dst=/job
    """
    command = ["distlog", "report", run, *(["--against", against] if against else [])]
    if "://" in run and not output:
        folder, mark, query = run.partition("?")
        output = f"{folder.rstrip('/')}/report.html{mark}{query}"
    if output and "://" in output:
        local = f"/tmp/distlog-{specs.macros.app_id}.html"
        steps = [[*command, "--output", local], ["python", "-c", _MOVE, local, output]]
        command = ["bash", "-c", " && ".join(map(shlex.join, steps))]
    elif output:
        command += ["--output", output]
    role = specs.Role(
        name="report",
        image=image,
        entrypoint=command[0],
        args=command[1:],
        resource=specs.resource(cpu=cpu, gpu=0, memMB=memMB, h=h),
        env=dict(env or {}),
        mounts=specs.parse_mounts(mounts) if mounts else [],
    )
    return specs.AppDef(name=name, roles=[role])
