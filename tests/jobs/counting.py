"""Prints 100 numbered lines, waits for the file `go`, and prints 100 more. It needs no torch.

With a file named `fail-RANK`, that rank removes the file and raises at the end instead.
"""

import os
import time
from pathlib import Path

RANK = os.environ["RANK"]


def count(numbers):
    for number in numbers:
        print(f"line {number} of rank {RANK}\n", end="", flush=True)


count(range(100))
Path(f"halfway-{RANK}").touch()
while not Path("go").exists():
    time.sleep(0.05)
count(range(100, 200))
if (order := Path(f"fail-{RANK}")).exists():
    order.unlink()
    raise ValueError(f"rank {RANK} fails on order")
