"""These modules summarise a stream of ids in fixed memory. They need NumPy, and no torch."""
