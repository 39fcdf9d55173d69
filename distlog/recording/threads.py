"""Which thread trains. It is the main one, unless a launcher runs the job's code in another."""

import os
import threading

_chosen: tuple[int, threading.Thread] | None = None  # with its process, since a fork leaves it


def train_in(thread: threading.Thread) -> None:
    global _chosen
    _chosen = os.getpid(), thread


def training() -> threading.Thread:
    return _chosen[1] if _chosen and _chosen[0] == os.getpid() else threading.main_thread()
