"""Provides gloo ranks for tests, and CPU stand-ins for ITEP's CUDA-only operators."""

from distlog.testing.itep_cpu import install_itep_cpu_ops
from distlog.testing.ranks import run_ranks

__all__ = ["install_itep_cpu_ops", "run_ranks"]
