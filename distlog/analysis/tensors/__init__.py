"""These modules read the summaries of watched tensors, and compare those of two runs."""
