"""How one rank ended, and whether it merely lost a peer."""

from dataclasses import dataclass, field

from distlog.analysis.failures import exceptions
from distlog.events import last_words
from distlog.events.job import Exit, ExitCall, Failure, Memory, RankState, Snapshot, Stall
from distlog.merge.rows import Typed

_STOP_SIGNALS = (-1, -2, -3, -15)
_LEAST_TIMEOUT_SECONDS = 10  # this is assumed where no group's timeout is on record
_SHARE_OF_TIMEOUT = 0.5  # a host may go on for a while after the call that times out


@dataclass
class Ending:
    rank: int
    host: str = "an unknown host"
    exit: Exit | None = None
    exit_time: float | None = None  # like all times here, on the clock of rank 0's node
    state: RankState | None = None
    finished: bool = False
    failure: Typed[Failure] | None = None  # what ended its main thread
    thread_failures: list[Typed[Failure]] = field(default_factory=list)
    stall: Stall | None = None  # a stall that never ended
    pause: Stall | None = None  # a pause that never ended, if no other state is known
    overdue: Stall | None = None  # a standstill of about the NCCL timeout, shortly before its end
    went_on: bool = False  # after that standstill
    exit_call: ExitCall | None = None
    launcher_signalled: bool = False
    backend: str | None = None
    timeout_seconds: float | None = None  # the shortest of its groups that have a watchdog
    abort_message: str | None = None
    memory: Memory | None = None
    clock_offset: float = 0.0

    @property
    def code(self) -> int | None:
        return self.exit.code if self.exit else None

    @property
    def snapshot(self) -> Snapshot | None:
        return self.state.snapshot if self.state else None

    def time_of(self, seen: Snapshot) -> float:
        """Returns when this rank's snapshot was taken, on the clock of rank 0's node."""
        return seen.us / 1e6 + self.clock_offset

    @property
    def step(self) -> int | None:
        state = self.failure.data.state if self.failure else self.state
        return state.current_step if state else None

    @property
    def trouble(self) -> str | None:
        """Returns 'timeout' or 'lost' if a peer caused the rank's end."""
        if self.failure:
            return exceptions.peer_trouble(self.failure.data)
        # NCCL's watchdog ends a rank with abort(), past Python, and not only for a timeout.
        if self.code != -6 or self.backend in (None, "gloo"):
            return None
        if self.abort_message and last_words.is_timeout(self.abort_message):
            return "timeout"
        if self.abort_message:
            return exceptions.trouble_in(self.abort_message)
        then = self.overdue.state.snapshot if self.overdue else None
        if then and (then.waiting or (then.collectives and not then.collectives.knows_completed)):
            return "timeout"
        seen = self.snapshot
        limit = (self.timeout_seconds or _LEAST_TIMEOUT_SECONDS) * _SHARE_OF_TIMEOUT
        has_waited = (
            seen and (seen.waiting or self.timeout_seconds) and seen.paused_seconds >= limit
        )
        return "timeout" if has_waited else None

    @property
    def gave_up_at(self) -> float | None:
        """Returns when its timeout passed, which on NCCL is up to a minute before its end."""
        ended = self.failure.time if self.failure else self.exit_time
        state = self.overdue.state if self.overdue else self.state
        seen = state.snapshot if state else None
        if not (ended and seen and self.timeout_seconds) or self.failure:
            return ended
        stood_since = self.time_of(seen) - seen.paused_seconds
        return min(ended, stood_since + self.timeout_seconds)

    @property
    def by_keyboard(self) -> bool:
        return self.failure is not None and self.failure.data.type == "KeyboardInterrupt"

    @property
    def interrupted(self) -> bool:
        return self.by_keyboard or (self.code in _STOP_SIGNALS and not self.stopped_by_launcher)

    @property
    def stopped_by_launcher(self) -> bool:
        return bool(self.exit and self.exit.stopped_by_launcher)

    @property
    def failed(self) -> bool:
        if self.exit:
            return self.code != 0
        return bool(self.failure and self.failure.data.origin in ("uncaught", "exiting"))
