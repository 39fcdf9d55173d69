"""Summaries of a stream, of ids or of memory sizes, in fixed memory. They need no torch."""
