"""Runs a test on the hot core in Python and on that in C."""

import os
import threading
from unittest import mock

import pytest

from distlog.recording.hot import compiled

EXTENSION = compiled.extension
NEEDS_C = pytest.mark.skipif(
    not EXTENSION and not os.environ.get("CI"), reason="`make compiled` builds the core in C"
)


def in_language(language):
    """Within this, a new recorder has that core, also in a rank that is forked."""
    assert EXTENSION or language == "Python", "the core in C is not built"
    return mock.patch.object(compiled, "extension", EXTENSION if language == "C" else None)


@pytest.fixture(params=["Python", pytest.param("C", marks=NEEDS_C)])
def language(request):
    with in_language(request.param):
        yield request.param


BOTH_CORES = pytest.mark.usefixtures("language")


def run_in_four_threads(work):
    """This thread is one of them."""
    others = [threading.Thread(target=work) for _ in range(3)]
    for thread in others:
        thread.start()
    work()
    for thread in others:
        thread.join()
