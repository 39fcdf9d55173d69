"""Keeps objects from being freed, where freeing them would harm the process."""

import ctypes


def never_free(value: object) -> None:
    """Keeps `value` alive even at the interpreter's exit, which empties any list that held it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
