"""In each process that a test starts. Collecting garbage is a third of torch's import and exit."""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
