"""A rank tells its node process or watcher which GPUs it uses, in a small file beside its spool."""

from pathlib import Path

from distlog.interruptions import ignoring
from distlog.store.files import MAX_STATE_BYTES, read_bounded, replace_file
from distlog.store.layout import Writer

_SUFFIX = ".gpus"


def write(folder: Path, writer: Writer, uuids: list[str]) -> None:
    replace_file(folder / (writer.name + _SUFFIX), "\n".join(uuids).encode())


def read(folder: Path, attempt: int, ranks: list[int]) -> dict[str, list[int]]:
    """Returns which of these ranks work on each GPU, by its UUID."""
    users: dict[str, set[int]] = {}
    with ignoring(OSError):
        for path in folder.glob(f"a{attempt}-*{_SUFFIX}"):
            writer = Writer.of(path.name)
            if writer and writer.rank is not None and writer.rank in ranks:
                for uuid in read_bounded(path, MAX_STATE_BYTES).decode(errors="replace").split():
                    users.setdefault(uuid, set()).add(writer.rank)
    return {uuid: sorted(found) for uuid, found in users.items()}


def nccl_log(scratch: str, attempt: int, rank: int) -> Path:
    """Returns the folder in which NCCL writes a rank's warnings, one file for each process."""
    return Path(scratch, f"nccl-a{attempt}-r{rank}")
