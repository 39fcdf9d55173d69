"""Training frameworks: their own steps, and the values that they log."""
