"""Which steps and batches get the costly observations."""

from distlog.recording.recorder import active
from distlog.recording.steps import is_sampled


def is_due(count: int, number: int | None = None) -> bool:
    """`count` is how many this process has seen, and `number` what the job calls this one."""
    every = active().settings.watch_every
    return is_sampled(count) or bool(every and (count if number is None else number) % every == 0)
