"""How the ranks divide the model and the batches, and the figures that rest on that."""
