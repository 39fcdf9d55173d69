"""TorchRec, observed by wrapping its classes: its own logging stubs mostly carry strings."""
