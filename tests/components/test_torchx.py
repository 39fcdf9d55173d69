"""The TorchX components. Slurm and Kubernetes requests are built, and sent nowhere."""

import inspect
import json
import re
import runpy
import shlex
from pathlib import Path

import fsspec
import pytest
from launching import BIN, Job, cli_json, free_port, messages, script
from torchx.components import dist
from torchx.schedulers import kubernetes_scheduler, slurm_scheduler
from torchx.specs.builders import materialize_appdef
from torchx.specs.file_linter import get_fn_docstring
from torchx.tracker.backend.fsspec import FsspecTracker

import distlog
from distlog import settings

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
FILE = ROOT / "components" / "__init__.py"
COMPONENTS = runpy.run_path(str(FILE))
AWKWARD = ["two words", "it's", 'say "hi"', "$HOME", "`id`", "a;b", "*", ""]
JOB = """
    import json, sys, torch.distributed as dist
    dist.init_process_group("gloo")
    print("arguments", json.dumps(sys.argv[1:]))
    dist.barrier()
"""


def torchx(component, *arguments, **variables):
    command = [BIN / "torchx", "run", "-s", "local_cwd", "-cfg", f"log_dir={Path.cwd()}"]
    return Job(*command, component, *arguments, DISTLOG=None, **variables).wait()


def documented(scheduler, component):
    """The job that docs/torchx.md submits to a scheduler."""
    text = (ROOT / "docs" / "torchx.md").read_text().replace("\\\n", "")
    arguments = re.search(rf"torchx run -s {scheduler} .*distlog\.{component} (.*)", text)[1]
    return materialize_appdef(COMPONENTS[component], shlex.split(arguments))


def test_one_node_runs_uploads_and_registers_with_the_tracker(tmp_path):
    (tmp_path / "tracked").mkdir()
    Path("tracker.conf").write_text(f"protocol=file\nroot_path={tmp_path}/tracked\n")
    bucket = f"file://{tmp_path}/bucket"
    options = ["--name", "exp/base", "--upload", bucket, "--export", "perfetto,parquet"]
    torchx(
        f"{FILE}:ddp",
        *["-j", "1x2", "--script", script(JOB), *options, "--exit_seconds", 60, "--", *AWKWARD],
        TORCHX_TRACKERS="fsspec",
        TORCHX_TRACKER_FSSPEC_CONFIG=tmp_path / "tracker.conf",
    )
    tracker = FsspecTracker(fsspec.filesystem("file"), f"{tmp_path}/tracked")
    [job] = tracker.run_ids()
    url = tracker.artifacts(job)["distlog"].path
    assert url == f"{bucket}/{distlog.load('base').path.name}"
    assert f"arguments {json.dumps(AWKWARD)}" in messages(distlog.load(url), rank=1)
    exports = Path(url.removeprefix("file://"), "exports")
    assert {path.name for path in exports.iterdir()} == {"trace.json", "parquet"}


def test_two_nodes_of_two_ranks_make_one_run_through_the_installed_component():
    options = ["--rdzv_port", free_port(), "--dir", "kept", "--exit_seconds", 60]
    torchx("distlog.ddp", "-j", "2x2", "--script", script(JOB), *options)
    [run] = cli_json("runs", "kept")["runs"]
    assert (run["world_size"], run["complete"], run["status"]) == (4, True, "succeeded")


def test_ddp_takes_what_dist_ddp_takes():
    ours, theirs = (inspect.signature(ddp).parameters for ddp in (COMPONENTS["ddp"], dist.ddp))
    assert {name: ours[name] for name in theirs} == dict(theirs)


@pytest.mark.parametrize("program", [["--script", "my train.py"], ["-m", "pkg.train"]])
def test_ddp_differs_from_dist_ddp_only_in_its_variables(program):
    arguments = [*program, "-j", "1:2x8", "--gpu", "8", "--max_retries", "3", "--env", "A=1"]
    arguments += ["--mounts", "type=bind,src=/a,dst=/b", "--image", "i:1", "--", *AWKWARD, "$$x"]
    ours, theirs = (materialize_appdef(ddp, arguments) for ddp in (COMPONENTS["ddp"], dist.ddp))
    assert ours.roles[0].env.pop("DISTLOG") == "1"
    assert ours == theirs


@pytest.mark.parametrize("name", ["ddp", "report"])
def test_every_option_has_help(name):
    helps = get_fn_docstring(COMPONENTS[name])[1]
    assert all(helps[option].strip() for option in inspect.signature(COMPONENTS[name]).parameters)


def test_every_option_of_ours_is_a_setting_that_distlog_accepts(monkeypatch):
    values = {"dir": "d", "level": "info", "console": "merged", "stall_seconds": "5m"}
    values |= {"watch": "a,b", "watch_every": "5", "export": "perfetto,parquet", "upload": "/u"}
    values |= {"max_bytes": "1GiB", "exit_seconds": "9", "disable": "logs,torchrec.zch"}
    values |= {"constraints": "better.json", "ids": "user*,item"}
    options = inspect.signature(COMPONENTS["ddp"]).parameters
    assert options.keys() - inspect.signature(dist.ddp).parameters.keys() == values.keys()
    wanted = settings.read(values)
    for name, value in COMPONENTS["ddp"](script="t.py", **values).roles[0].env.items():
        monkeypatch.setenv(name, value)
    assert settings.read() == (wanted[0], [])


def test_slurm_gets_two_nodes_of_eight_gpus_and_every_variable_whole(monkeypatch):
    monkeypatch.setenv("PATH", "")  # so that TorchX cannot ask a real sinfo for the partition
    scheduler = slurm_scheduler.create_scheduler("test")
    request = scheduler.submit_dryrun(documented("slurm", "ddp"), {}).request
    assert len(request.replicas) == 2
    for replica in request.replicas.values():
        sbatch, srun = (shlex.split(" ".join(words)) for words in replica.materialize())
        [exported] = [word for word in srun if word.startswith("--export=")]
        assert "--gpus-per-task=8" in sbatch and "--nnodes 2 --nproc_per_node 8" in srun[-1]
        assert {"DISTLOG=1", "DISTLOG_WATCH=sparse.*+over"} <= set(exported[9:].split(","))


def pods(app):
    scheduler = kubernetes_scheduler.create_scheduler("test")
    resource = scheduler.submit_dryrun(app, {"queue": "default"}).request.resource
    return [task["template"].spec.containers[0] for task in resource["spec"]["tasks"]]


def test_kubernetes_gets_two_pods_of_eight_gpus():
    containers = pods(documented("kubernetes", "ddp"))
    assert len(containers) == 2
    for container in containers:
        variables = {variable.name: variable.value for variable in container.env}
        assert (variables["DISTLOG"], variables["DISTLOG_UPLOAD"]) == ("1", "s3://bucket/runs")
        assert container.resources.limits["nvidia.com/gpu"] == "8"
        assert "--nnodes 2 --nproc_per_node 8" in container.command[-1]


def test_the_report_job_asks_for_no_gpu():
    [container] = pods(documented("kubernetes", "report"))
    assert "nvidia.com/gpu" not in container.resources.limits
