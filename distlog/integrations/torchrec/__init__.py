"""These integrations wrap TorchRec's classes, since its own logging mostly carries strings."""
