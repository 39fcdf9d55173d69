"""A version that lacks what one hook needs costs only that hook."""

import shutil
from pathlib import Path

import torchrec
from launching import JOBS, alarms, cli_json, torchrun

import distlog


def test_a_renamed_method_and_a_moved_module_are_reported_and_the_rest_is_recorded():
    later = shutil.copytree(Path(torchrec.__file__).parent, "later/torchrec")
    for path in Path(later).rglob("*.py"):
        text = path.read_text()
        changed = text.replace("_init_regroup", "_init_slow_regroup")
        changed = changed.replace("train_pipeline.tracing", "train_pipeline.traces")
        if changed != text:
            path.write_text(changed)
    pipelines = Path(later, "distributed/train_pipeline")
    (pipelines / "tracing.py").rename(pipelines / "traces.py")

    torchrun(JOBS / "click_model.py", "--steps=3", ranks=1, PYTHONPATH="later").wait()
    assert set(cli_json("show")["unavailable_hooks"]) == {
        "KTRegroupAsDict._init_regroup",
        "torchrec.distributed.train_pipeline.tracing",
    }
    run = distlog.load()
    assert run.plans[0].tables and run.events("torchrec.pipeline")
    assert run.events("torchrec.regroup")[-1].data["fused"]
    assert [finding.code for finding in run.findings if "could not attach" in finding.summary]
    assert not alarms(run)
