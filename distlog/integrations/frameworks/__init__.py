"""These integrations follow a training framework's steps, and record the values that it logs."""
