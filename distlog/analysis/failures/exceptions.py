"""Picks the exception that ended a rank, and tells the rank's error from a peer's doing."""

import re

from msgspec.structs import replace

from distlog.analysis.record import Record
from distlog.events.job import TRACEBACK, Failure, RankState
from distlog.merge.rows import Typed

_FROM_C10D = re.compile(
    r"gloo|nccl|c10d|TCPStore|\bDist\w*Error|ProcessGroup|monitoredBar|^RuntimeError: Wait timeout",
    re.I,
)
_TIMEOUT = re.compile(r"timed out|timeout", re.I)
_LOST = re.compile(
    r"closed by peer|reset by peer|connection (was likely )?(closed|refused|reset)|broken pipe"
    r"|remote process exited|ncclRemoteError|communicator was aborted|failed to recv|socket closed"
    r"|connectFullMesh|pair closure|unexpected EOF",
    re.I,
)
_ARGUMENT_ERRORS = ("TypeError", "ValueError")  # these may list a `timeout` parameter
_RAISED = re.compile(r"^(?:\w+\.)*(\w+)(?:: (.*))?$", re.MULTILINE)
_CLEAN_UP_COLLECTIVES = 5
_HEADLINE_CHARACTERS = 300


def trouble_in(error: str) -> str | None:
    if not _FROM_C10D.search(error) or error.startswith(_ARGUMENT_ERRORS):
        return None
    return "timeout" if _TIMEOUT.search(error) else "lost" if _LOST.search(error) else None


def _text(failure: Failure) -> str:
    return f"{failure.type}: {failure.message}"


def peer_trouble(failure: Failure) -> str | None:
    """Returns 'timeout' or 'lost' if another rank caused the first error of the chain."""
    return trouble_in(failure.causes[-1] if failure.causes else _text(failure))


def headline(failure: Failure) -> str:
    lines = failure.message.strip().splitlines() or [""]
    # A DataLoader re-raises its worker's error, with the worker's traceback as the message.
    if "worker process" in lines[0] and lines[0].startswith("Caught "):
        raised = _RAISED.search(failure.message.rpartition(TRACEBACK)[2])
        return f"{(raised[0] if raised else lines[-1])[:300]} (in a DataLoader worker)"
    # So does a distributed checkpoint, with the traceback of each rank that failed.
    _, _, tracebacks = failure.message.partition(TRACEBACK)
    if failure.type == "CheckpointException" and (raised := _RAISED.search(tracebacks)):
        return f"{raised[0][:300]} (in a distributed checkpoint)"
    if failure.causes and trouble_in(_text(failure)):  # only the clean-up lost its peer
        return failure.causes[-1].partition("\n")[0][:300]
    return f"{failure.type}: {_shortened(lines[0])}".removesuffix(": ")


def _shortened(line: str) -> str:
    """Cuts a long line after its last whole sentence, if one ends early enough."""
    if len(line) <= _HEADLINE_CHARACTERS:
        return line
    sentences, stop, _ = line[:_HEADLINE_CHARACTERS].rpartition(". ")
    return f"{sentences}." if stop else line[:_HEADLINE_CHARACTERS]


def _is_cause(first: Failure, cause: str) -> bool:
    return _text(first)[:200].strip(": \n") in cause


def _went_on(failure: Failure, later: RankState | None) -> bool:
    """Scripts also train inside an `except` block, for instance where no checkpoint was found."""
    if not later or later.beats != failure.state.beats:
        return later is not None and later.beats > failure.state.beats
    before = failure.state.snapshot.collectives if failure.state.snapshot else None
    after = later.snapshot.collectives if later.snapshot else None
    # Calls that were open at the error may end later, and are no sign that the rank went on.
    begun, ended = before.enqueued if before else 0, after.completed if after else 0
    return ended > begun + _CLEAN_UP_COLLECTIVES


def fatal(
    events: list[Typed[Failure]], last: RankState | None, resumed_at: float
) -> Typed[Failure] | None:
    """Returns the exception that the rank did not get over. `events` are oldest first."""
    last = last or (events[-1].data.state if events else None)
    chosen: Typed[Failure] | None = None
    outlived: list[Failure] = []
    for event in events:
        causes = [c for c in event.data.causes if not any(_is_cause(o, c) for o in outlived)]
        failure = replace(event.data, causes=causes)
        if failure.origin == "handling":
            if _went_on(failure, last):
                outlived.append(failure)
                continue
            if event.time < resumed_at or (chosen and chosen.data.origin == "uncaught"):
                continue
        follows = chosen and any(_is_cause(chosen.data, cause) for cause in causes)
        # Where the clean-up failed too, but only in a collective, the first error is the story.
        is_clean_up = failure.origin == "handling" or _FROM_C10D.search(_text(failure))
        if not (follows and is_clean_up):
            chosen = replace(event, data=failure)
    return chosen


def logged(record: Record, attempt: int, states: dict[int, RankState]) -> dict[int, Typed[Failure]]:
    """Finds the tracebacks that these ranks logged or printed in their last step."""
    if not states:
        return {}
    found = {}
    where = f"contains(data, '{TRACEBACK}')"
    for event in record.events(["log"], states, attempt=attempt, where=where):
        text = str(event.data.get("traceback") or event.data.get("message"))
        raised = list(filter(None, map(_RAISED.search, text.split(TRACEBACK)[1:])))
        for rank in states.keys() & event.ranks:
            if raised and states[rank].step == event.step:
                failure = Failure(
                    origin="logged",
                    type=raised[-1][1],
                    message=raised[-1][2] or "",
                    traceback=text,
                    stack=re.findall(r'File "(.*", line \d+)', text),
                    causes=[match[0] for match in reversed(raised[:-1])],
                    state=states[rank],
                )
                found[rank] = Typed(event.time, attempt, [rank], event.step, failure)
    return found
