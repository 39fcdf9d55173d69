"""A version that lacks what one hook needs costs only that hook."""

import shutil
from pathlib import Path

import pytest
import torchrec
from launching import JOBS, alarms, cli_json, torchrun

import distlog

pytestmark = pytest.mark.slow


def test_a_renamed_method_and_a_moved_module_are_reported_and_the_rest_is_recorded():
    later = shutil.copytree(Path(torchrec.__file__).parent, "later/torchrec")
    for path in Path(later).rglob("*.py"):
        text = path.read_text()
        changed = text.replace("_init_regroup", "_init_slow_regroup")
        changed = changed.replace("itep_modules", "pruning_modules")
        if changed != text:
            path.write_text(changed)
    Path(later, "modules/itep_modules.py").rename(Path(later, "modules/pruning_modules.py"))

    torchrun(JOBS / "click_model.py", "--steps=3", ranks=1, PYTHONPATH="later").wait()
    assert set(cli_json("show")["unavailable_hooks"]) == {
        "KTRegroupAsDict._init_regroup",
        "torchrec.modules.itep_modules",
    }
    states = {known["name"]: known["state"] for known in cli_json("show")["integrations"]}
    unavailable = [name for name, state in states.items() if state == "unavailable"]
    assert unavailable == ["torchrec.itep", "torchrec.regroup"]
    run = distlog.load()
    assert run.plans[0].tables and run.events("torchrec.pipeline")
    assert run.events("torchrec.regroup")[-1].data["fused"]
    assert [finding.code for finding in run.findings if "could not attach" in finding.summary]
    assert not alarms(run)
