"""Process groups, root models, optimizers and tensors."""
