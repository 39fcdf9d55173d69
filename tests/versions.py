"""Skips for what an older torch or TorchRec cannot do, with or without distlog."""

from importlib import metadata

import pytest
from packaging.version import Version


def needs(package, lowest, what):
    installed = [Version(found.version) for found in metadata.distributions(name=package)]
    is_older = not installed or installed[0].release < Version(lowest).release
    return pytest.mark.skipif(is_older, reason=f"{what} needs {package} {lowest}")


FSDP2_ON_CPU = needs("torch", "2.8", "fully_shard on CPU")
ROW_WISE_ITEP = needs("torchrec", "1.2", "ITEP on a row-wise table")
