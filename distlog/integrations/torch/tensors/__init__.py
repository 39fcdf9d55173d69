"""The tensors that pass through the root model."""
