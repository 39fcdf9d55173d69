"""Where the ranks' time and memory went, and what their checkpoints kept."""
