"""The DLRM example at 0.3 s a step. In the end rank 1 makes a call of its own, and it hangs."""

import itertools
import runpy
import sys
import time
from pathlib import Path

import torch.distributed as dist
from torchrec.distributed import TrainPipelineSparseDist

STEPS, STEP_SECONDS = 200, 0.3
EXAMPLE = Path(__file__).parent.parent / "examples" / "dlrm.py"
steps, progress = itertools.count(), TrainPipelineSparseDist.progress


def slowly(pipeline, batches):
    time.sleep(STEP_SECONDS - time.time() % STEP_SECONDS)
    if next(steps) == STEPS and dist.get_rank() == 1:
        dist.barrier()
    return progress(pipeline, batches)


TrainPipelineSparseDist.progress = slowly
sys.path.insert(0, str(EXAMPLE.parent))
sys.argv = [EXAMPLE.name, f"--steps={2 * STEPS}"]
runpy.run_path(str(EXAMPLE), run_name="__main__")
