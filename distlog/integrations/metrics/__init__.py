"""The loss, learning rates and other numbers that a job has anyway."""
