"""Carries spool bytes to rank 0's node through torch.distributed."""
