"""Compiles `_compiled.c`. As a script it builds beside the source, unless that build is there.

pip runs this before anything is installed, so it imports only Python's own library.
"""

import os
import shlex
import subprocess
import sysconfig
import tempfile
import zlib
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

SOURCE = Path(__file__).with_name("_compiled.c")
_FLAGS = ("-shared", "-fPIC", "-std=gnu11", "-O2", "-fwrapv", "-Wall")


def file_name() -> str:
    """The name holds a checksum of the source, so a build of another version is never loaded."""
    source = b"".join(path.read_bytes() for path in sorted(SOURCE.parent.glob("*.c")))
    return f"_compiled_{zlib.crc32(source):08x}{EXTENSION_SUFFIXES[0]}"


def build(folder: Path) -> Path:
    """Raises OSError or CalledProcessError where there is no compiler, or no headers."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    # With exceptions, a daemon thread that Python ends at its exit would free objects with no GIL.
    flags = [*_FLAGS, *shlex.split(os.environ.get("CFLAGS", "")), "-fno-exceptions"]
    headers = [f"-I{sysconfig.get_path(name)}" for name in ("include", "platinclude")]
    built = folder / file_name()
    # A running job may have the old file mapped, so it is replaced and never written over.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        output = Path(scratch, built.name)
        subprocess.run([*compiler, *flags, *headers, SOURCE, "-o", output], check=True)
        output.replace(built)
    for stale in set(folder.glob(f"_compiled_*{EXTENSION_SUFFIXES[0]}")) - {built}:
        stale.unlink(missing_ok=True)
    return built


if __name__ == "__main__" and not SOURCE.with_name(file_name()).exists():
    build(SOURCE.parent)
