"""Words sizes and durations for people, both in a running job and on the reading side."""


def byte_unit(count: float) -> tuple[str, int]:
    units = (("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10))
    return next((unit for unit in units if abs(count) >= unit[1]), ("B", 1))


def size(count: float | None) -> str:
    if count is None:
        return "-"
    unit, scale = byte_unit(count)
    return f"{count / scale:.1f} {unit}" if scale > 1 else f"{count:.0f} B"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
