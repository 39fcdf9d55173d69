"""The TorchX components. Slurm and Kubernetes requests are built, and sent nowhere."""

import inspect
import json
import re
import runpy
import shlex
import warnings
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
BUILT_IN = [getattr(dist, name) for name in ("torchrun", "ddp") if hasattr(dist, name)]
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
    options += ["--rdzv_conf", "join_timeout=300,timeout=300", "--metadata", "team=ads"]
    torchx("distlog.ddp", "-j", "2x2", "--script", script(JOB), *options)
    [run] = cli_json("runs", "kept")["runs"]
    assert (run["world_size"], run["complete"], run["status"]) == (4, True, "succeeded")


def options_of(component):
    """TorchX's versions spell their types differently, so those are left out."""
    parameters = inspect.signature(component).parameters
    return {name: (one.kind, one.default) for name, one in parameters.items()}


def test_ddp_takes_what_torchxs_own_components_take():
    for component in BUILT_IN:
        assert options_of(component).items() <= options_of(COMPONENTS["ddp"]).items()


def test_a_bare_j_is_processes_on_one_node_and_nothing_warns():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        [role] = COMPONENTS["ddp"](script="t.py", j="2", h="gpu.large").roles
    assert role.num_replicas == 1 and "--nnodes 1 --nproc_per_node 2" in role.args[-1]


def test_metadata_and_the_rendezvous_settings_arrive_on_every_version():
    arguments = ["--script", "t.py", "--metadata", "a=1,b=2", "--rdzv_conf", "x=1,y=two words"]
    app = materialize_appdef(COMPONENTS["ddp"], arguments)
    words = shlex.split(app.roles[0].args[-1])
    assert words[:5] == ["torchrun", "--rdzv_backend", "c10d", "--rdzv_conf", "x=1,y=two words"]
    assert app.metadata == {"a": "1", "b": "2"}


@pytest.mark.parametrize(
    ("given", "passed"),
    [
        ("https://chat.example/hook?to=a,b&k=1", "https://chat.example/hook?to=a%2Cb&k=1"),
        ("/opt/page --team ads", "/opt/page --team ads"),
    ],
)
def test_an_alert_reaches_slurm_whole(monkeypatch, given, passed):
    app = COMPONENTS["ddp"](script="t.py", alert=given)
    [(_, srun)] = slurm_commands(monkeypatch, app)
    assert f"DISTLOG_ALERT={passed}" in exported(srun)


def test_a_program_with_a_comma_is_refused_and_not_shown():
    with pytest.raises(ValueError, match="comma") as refused:
        COMPONENTS["ddp"](script="t.py", alert="page --token secret,more")
    assert "secret" not in str(refused.value)


@pytest.mark.parametrize("program", [["--script", "my train.py"], ["-m", "pkg.train"]])
def test_ddp_differs_from_torchxs_own_only_in_its_variables(program):
    arguments = [*program, "-j", "1:2x8", "--gpu", "8", "--max_retries", "3", "--env", "A=1"]
    arguments += ["--mounts", "type=bind,src=/a,dst=/b", "--image", "i:1", "--", *AWKWARD, "$$x"]
    ours, theirs = (materialize_appdef(ddp, arguments) for ddp in (COMPONENTS["ddp"], BUILT_IN[0]))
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
    values |= {"constraints": "better.json", "ids": "user*,item", "alert": "echo found"}
    others = {*options_of(dist.ddp), "metadata", "rdzv_conf"}
    assert options_of(COMPONENTS["ddp"]).keys() - others == values.keys()
    wanted = settings.read(values)
    for name, value in COMPONENTS["ddp"](script="t.py", **values).roles[0].env.items():
        monkeypatch.setenv(name, value)
    assert settings.read() == (wanted[0], [])


def slurm_commands(monkeypatch, app):
    """Returns the words for sbatch and for srun, of each node."""
    monkeypatch.setenv("PATH", "")  # so that TorchX cannot ask a real sinfo for the partition
    request = slurm_scheduler.create_scheduler("test").submit_dryrun(app, {}).request
    nodes = (replica.materialize() for replica in request.replicas.values())
    return [[shlex.split(" ".join(words)) for words in node] for node in nodes]


def exported(srun):
    [option] = [word for word in srun if word.startswith("--export=")]
    return set(option.removeprefix("--export=").split(","))


def test_slurm_gets_two_nodes_of_eight_gpus_and_every_variable_whole(monkeypatch):
    nodes = slurm_commands(monkeypatch, documented("slurm", "ddp"))
    assert len(nodes) == 2
    for sbatch, srun in nodes:
        assert any(re.fullmatch("--gpus-per-(task|node)=8", word) for word in sbatch)
        assert "--nnodes 2 --nproc_per_node 8" in srun[-1]
        assert {"DISTLOG=1", "DISTLOG_WATCH=sparse.*+over"} <= exported(srun)


def pods(app):
    scheduler = kubernetes_scheduler.create_scheduler("test")
    # Without the second, a TorchX after 0.7 would send the request to a cluster to check it.
    config = {"queue": "default", "validate_spec": False}
    resource = scheduler.submit_dryrun(app, config).request.resource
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
