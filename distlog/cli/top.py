import contextlib
import io
import shutil
import sys
import time

import click

from distlog.analysis.hardware import figures
from distlog.analysis.locate import find_run
from distlog.analysis.timing import memory, split, wording
from distlog.analysis.timing.now import LatestFindings, Now, RankNow, now
from distlog.analysis.timing.wording import span
from distlog.analysis.wording import count, duration, number, size
from distlog.cli import drawing, terminal
from distlog.cli.doctor import headline

_SHOWN_RANKS, _SHOWN_FINDINGS = 6, 2
_REFRESH_SECONDS, _BUSY_SHARE = 1, 0.25  # it may share its cores with the job
_STALE_SECONDS = 5  # an older speed is shown with its age
_IDLE_SECONDS = 3  # a longer time without progress is pointed out
_HOME_AND_CLEAR = "\x1b[H\x1b[J"


@click.command("top")
@terminal.run_argument
def command(run: str | None) -> None:
    """Watch a running job. Prints once if its output is not a terminal."""
    path, findings = find_run(run), LatestFindings()
    if not sys.stdout.isatty():
        _print(now(path, findings))
        return
    last_running = time.monotonic()
    while True:
        began = time.monotonic()
        seen = now(path, findings)
        with contextlib.redirect_stdout(screen := _Screen()):  # drawn at once, with no flicker
            _print(seen)
        lines = screen.getvalue().splitlines()[: shutil.get_terminal_size().lines - 1]
        click.echo(_HOME_AND_CLEAR + "\n".join(lines))
        last_running = began if seen.status == "running" else last_running
        if seen.has_ended or began - last_running > terminal.QUIET_SECONDS:
            return
        time.sleep(max(_REFRESH_SECONDS, (time.monotonic() - began) / _BUSY_SHARE))


class _Screen(io.StringIO):
    def isatty(self) -> bool:
        return True


def _print(seen: Now) -> None:
    which = f", attempt {seen.attempt}" if seen.attempt else ""
    about = f"{seen.status}{which}, {duration(seen.seconds)}, {count(len(seen.ranks), 'rank')}"
    terminal.say(f"{seen.name}: {about}", bold=True)
    timed = [rank for rank in seen.ranks if rank.step_ms]
    terminal.fields(
        [
            ("step", _steps(seen)),
            ("speed", _speed(seen)),
            (
                "loss",
                f"{seen.loss[-1].mean:.4g}  {drawing.sparkline(seen.loss)}" if seen.loss else "",
            ),
            ("time", wording.shares(split.mean_of([rank.step_ms for rank in timed]))),
            ("memory", _memory(seen.ranks)),
            ("GPUs", figures.overview(seen.gpus)),
        ]
    )
    if timed:
        _print_slowest(timed)
    click.echo()
    for finding in seen.findings[:_SHOWN_FINDINGS]:
        headline(finding)
    if more := seen.findings[_SHOWN_FINDINGS:]:
        terminal.say(f"also: {', '.join(dict.fromkeys(finding.code for finding in more))}")
    if not seen.findings:
        terminal.say("No findings so far.")


def _steps(seen: Now) -> str:
    steps = [rank.step for rank in seen.ranks if rank.step is not None]
    if not steps:
        return "none yet"
    text = f"{max(steps):,}" if max(steps) - min(steps) < 2 else f"{min(steps):,} to {max(steps):,}"
    idle = max(rank.idle_seconds for rank in seen.ranks)
    is_idle = seen.status == "running" and idle > _IDLE_SECONDS
    return f"{text}, no progress for {duration(idle)}" if is_idle else text


def _speed(seen: Now) -> str:
    if seen.median_step_ms is None:
        return ""
    texts = [f"{span(seen.median_step_ms)} a step"]
    if seen.samples_per_second:
        texts.append(f"{number(seen.samples_per_second)} samples a second")
    if seen.age_seconds and seen.age_seconds > _STALE_SECONDS:
        texts.append(f"as of {duration(seen.age_seconds)} ago")
    return ", ".join(texts)


def _memory(ranks: list[RankNow]) -> str:
    points = {rank.rank: rank.memory for rank in ranks if rank.memory}
    texts = []
    for name, field in memory.SIZES.items():
        sizes = {rank: getattr(point, field) or 0 for rank, point in points.items()}
        if any(sizes.values()):
            top = max(sizes, key=sizes.__getitem__)
            texts.append(f"{name} {size(sizes[top])} (rank {top})")
    if points:
        texts.append(f"{size(min(p.available_bytes for p in points.values()))} left on a host")
    return ", ".join(texts)


def _print_slowest(ranks: list[RankNow]) -> None:
    terminal.heading("The slowest ranks, which wait least for the others")
    rows = [
        [rank.rank, rank.host, rank.step, *map(span, rank.step_ms.values())]
        for rank in sorted(ranks, key=lambda rank: -split.own_ms(rank.step_ms))[:_SHOWN_RANKS]
    ]
    terminal.table(["rank", "host", "step", *ranks[0].step_ms], rows)
