"""Watched tensors: one run's summaries, and two runs side by side."""
