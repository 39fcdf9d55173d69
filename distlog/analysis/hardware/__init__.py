"""Reads what a run knows of its GPUs and network ports."""
