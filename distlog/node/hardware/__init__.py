"""Samples the GPUs and network ports that a node's ranks use, from outside the ranks."""
