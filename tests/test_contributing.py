"""The integration, finding and launcher in CONTRIBUTING.md work as they stand, each as one file."""

import json
import re
import shutil
from pathlib import Path

import pytest
from launching import python, script

ROOT = Path(__file__).parent.parent


@pytest.mark.slow
def test_each_example_is_one_new_file():
    shutil.copytree(ROOT / "distlog", "copy/distlog")
    examples = re.findall(
        r"```python\n# (\S+)\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.S
    )
    assert len(examples) == 3
    for path, source in examples:
        Path("copy", path).write_text(source)
    job = script("""
        import os, torch, torch.distributed as dist
        rank = int(os.environ["FLUX_TASK_RANK"])
        dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
        torch.manual_seed(7)
        dist.barrier()
    """)
    for rank in [python(job, FLUX_TASK_RANK=rank, PYTHONPATH="copy") for rank in range(2)]:
        rank.wait()

    def ask(*command):
        main = "from distlog.cli import main; main()"
        return json.loads(python("-c", main, *command, "--json", PYTHONPATH="copy").wait().stdout)

    assert [(f["code"], f["ranks"]) for f in ask("doctor")["findings"]] == [("same_seed", [0, 1])]
    assert {"name": "torch.seeds", "state": "attached", "reason": ""} in ask("show")["integrations"]
    launchers = ask(
        "sql", "SELECT DISTINCT data ->> 'launcher' AS name FROM events WHERE name NOTNULL"
    )
    assert launchers == [{"name": "flux"}]
