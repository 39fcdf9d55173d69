"""Runs TorchRec's planner again on a recorded model, with no GPU and none of the user's code."""
