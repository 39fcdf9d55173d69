"""Summaries of a stream of ids, in fixed memory. They need NumPy, and no torch."""
