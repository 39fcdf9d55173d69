"""The one line that stands for an exception."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

from distlog.testing import run_ranks


@pytest.mark.slow
def test_a_distributed_checkpoints_error_is_named_by_what_its_ranks_raised():
    def job():
        dcp.save({"weight": torch.ones(2)}, checkpoint_id="saved")
        dcp.load({"bias": torch.ones(2)}, checkpoint_id="saved")

    summary = run_ranks(job, 1, check=False).findings[0].summary
    assert "RuntimeError: Missing key in checkpoint state_dict: bias." in summary
