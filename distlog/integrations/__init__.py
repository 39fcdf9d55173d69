"""One module per thing observed. Each has an `install()` that imports nothing it observes."""
