"""However the ranks are started, they end in one merged run."""

import json
import os
import sys
from pathlib import Path

import pytest
from launching import BIN, Job, cli_json, free_port, messages, python, script, torchrun, two_nodes

import distlog

pytestmark = pytest.mark.slow

HELLO = "print('hello')"
JOIN = """
    import torch.distributed as dist
    dist.init_process_group("gloo")
    print("hello")
    dist.barrier()
    dist.destroy_process_group()
"""


def greeted(directory="runs"):
    """The ranks whose line is in the directory's only run."""
    [path] = Path(directory).iterdir()
    events = distlog.load(path).events("log")
    return [event.ranks for event in events if event.data["message"] == "hello"]


@pytest.mark.parametrize(
    "command",
    [
        ["-m", "job"],
        ["--run-path", "job.py"],
        ["--no-python", "sh", "-c", f"'{sys.executable}' job.py"],
    ],
    ids=lambda command: command[0],
)
def test_each_way_that_torchrun_starts_a_script_is_recorded(command):
    script(HELLO)
    torchrun(*command).wait()
    assert greeted() == [[0, 1]]
    assert cli_json("show")["exit_codes"] == {"0": 0, "1": 0}


@pytest.mark.parametrize(
    ("rendezvous", "directories"), [("static", "aa"), ("c10d", "aa"), ("c10d", "ab")]
)
def test_two_agents_end_in_one_run_on_rank_0_s_node(rendezvous, directories):
    job = script("""
        import os, pathlib
        print("hello")
        if os.environ["RANK"] == "0":
            pathlib.Path("first").write_text(os.environ["DISTLOG_DIR"])
    """)
    variables = [{"DISTLOG_DIR": name} for name in directories]
    nodes = [node.wait() for node in two_nodes(job, rendezvous=rendezvous, variables=variables)]
    first = Path("first").read_text()
    [run] = Path(first).iterdir()
    manifest = json.loads((run / "manifest.json").read_text())  # as the job left it
    assert manifest["attempts"][0]["exit_codes"] == {"0": 0, "1": 0}
    assert (run / "job.log").read_text().count(" hello\n") == 1
    assert greeted(first) == [[0, 1]] and cli_json("show", first)["complete"]
    assert sum("distlog: next:" in node.stderr for node in nodes) == 1


def test_plain_ddp_is_recorded_where_torchrec_cannot_be_imported():
    job = script("""
        import sys
        sys.modules["torchrec"] = sys.modules["fbgemm_gpu"] = None
        import torch
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        for _ in range(4):
            model(torch.ones(2)).sum().backward()
        del model  # torch can hang or abort if DDP is the last to hold a gloo group
        torch.distributed.destroy_process_group()
    """)
    torchrun(job, "--lr", "0.1").wait()
    summary = cli_json("show")
    assert (summary["steps"], summary["status"], summary["complete"]) == (4, "succeeded", True)
    assert summary["command"][-3:] == ["job.py", "--lr", "0.1"]
    assert summary["versions"]["torch"] and not summary["unavailable_hooks"]
    assert list(summary["hosts"].values()) == [[0, 1]]


def test_a_forked_child_keeps_the_script_s_sigterm_handler():
    job = script("""
        import os, signal, time
        signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
        if not (child := os.fork()):
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(30)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """)
    assert torchrun(job, ranks=1).wait().stdout == "7\n"


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_mp_spawn_gives_one_run_and_one_warning_for_a_bad_setting(method):
    job = script(f"""
        import os, torch

        def main(rank):
            store = "file://" + os.path.abspath("store")
            torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
            print("hello")
            torch.distributed.barrier()

        if __name__ == "__main__":
            torch.multiprocessing.start_processes(main, nprocs=2, start_method={method!r})
    """)
    stderr = python(job, DISTLOG_LEVEL="loud").wait().stderr
    assert stderr.count("DISTLOG_LEVEL") == stderr.count("distlog: next:") == 1
    assert greeted() == [[0, 1]]
    assert cli_json("show")["exit_codes"] == {"0": 0, "1": 0}


def test_ranks_with_only_variables_as_under_srun_share_one_run():
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2}
    job = script("""
        import os
        print("hello")
        os.environ["RANK"] = os.environ["SLURM_PROCID"]
        import torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
    """)
    for rank in [python(job, SLURM_PROCID=rank, **meeting) for rank in range(2)]:
        rank.wait()
    assert greeted() == [[0, 1]] and cli_json("show")["complete"]


def test_init_in_a_script_under_torchrun_needs_no_variable():
    job = script("    import distlog; distlog.init(name='mine')" + JOIN)
    assert torchrun(job, DISTLOG=None).wait().stderr.count("distlog: next:") == 1
    assert greeted() == [[0, 1]] and cli_json("show")["name"] == "mine"


def test_init_in_a_plain_script_outranks_the_variables_and_can_be_repeated():
    job = script("""
        import os, distlog
        distlog.init(dir="elsewhere")
        distlog.init()
        os.chdir("/")
        print("hello")
    """)
    python(job, DISTLOG=None).wait()
    assert greeted("elsewhere") == [[0]] and not Path("runs").exists()


def test_torchx_runs_the_component():
    command = ["run", "-s", "local_cwd", "distlog.ddp", "-j", "1x2", "--name", "trial"]
    loopback = ["--env", "PET_LOCAL_ADDR=127.0.0.1"]
    Job(BIN / "torchx", *command, *loopback, "--script", script(HELLO), DISTLOG=None).wait()
    assert greeted() == [[0, 1]] and cli_json("show")["name"] == "trial"


def test_torchx_still_lists_its_own_components():
    listed = Job(BIN / "torchx", "builtins", DISTLOG=None).wait().stdout.split()
    assert {"dist.ddp", "utils.echo", "distlog.ddp"} <= set(listed)


@pytest.mark.parametrize("command", [["-m", "pip", "list"], ["-c", "print(1)"]], ids=["pip", "-c"])
def test_a_process_that_is_no_job_leaves_nothing(command):
    job = python(*command, PIP_DISABLE_PIP_VERSION_CHECK=1).wait()
    assert "distlog: " not in job.stderr and not Path("runs").exists()


@pytest.mark.parametrize("switch", [None, "0", "", "off"])
def test_switched_off_python_imports_nothing_of_ours(switch):
    code = "import sys; print([m for m in sys.modules if 'distlog' in m or 'wrapt' in m])"
    assert python("-c", code, DISTLOG=switch).wait().stdout == "[]\n"


def test_switched_on_python_imports_neither_torch_nor_duckdb():
    code = "import sys; print({'distlog', 'torch', 'duckdb'} & set(sys.modules))"
    assert python("-c", code).wait().stdout == "{'distlog'}\n"


def test_a_wheel_works_outside_the_checkout():
    checkout, target = Path(__file__).parents[2], Path("site").absolute()
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", target]
    python("-m", "pip", "install", *options, checkout, DISTLOG=None).wait()
    # -S leaves out this environment's own .pth files; its libraries come through PYTHONPATH.
    job = script(f"""
        import site
        site.addsitedir({str(target)!r})
        print("hello")
        import distlog, distlog_components
        distlog.event("begin")
        print(distlog.__file__)
        print(distlog_components.__file__)
    """)
    libraries = [path for path in sys.path if path.endswith("site-packages")]
    python("-S", job, PYTHONPATH=os.pathsep.join([str(target), *libraries])).wait()
    hello, *files = messages(distlog.load())
    assert hello == "hello" and [Path(file).parent.parent for file in files] == [target] * 2
    assert (target / "bin" / "distlog").exists() and not (target / "components").exists()
