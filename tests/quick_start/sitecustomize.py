"""In the processes that a test starts, unless it is marked `whole_exit`.

Collecting garbage is nearly half of the time that Python takes to import torch and to exit.
"""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
