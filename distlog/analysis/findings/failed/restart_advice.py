"""Says whether a restart is likely to help a failed run, and what its failures have in common."""

import contextlib
from collections.abc import Callable, Iterator

import msgspec

from distlog.analysis.failures import endings, recurrence
from distlog.analysis.failures.endings import Outcome
from distlog.analysis.failures.recurrence import HOST, STEP, Failed, Recurrence
from distlog.analysis.findings.failed import hardware_fault
from distlog.analysis.findings.failed.out_of_memory import END_OTHER_PROCESSES
from distlog.analysis.findings.failed.restarts import was_an_error
from distlog.analysis.findings.finding import OF_PATTERN, OF_RESTART, Finding
from distlog.analysis.record import Record
from distlog.analysis.wording import at_step, listing
from distlog.events.ranks import name_ranks
from distlog.store.layout import RunError

YES, NO, UNKNOWN = "yes", "no", "unknown"
_OPENINGS = {YES: "likely to help", NO: "unlikely to help", UNKNOWN: "whether it helps is unknown"}
_SET_UP_AGAIN = "the ranks would be set up in the same way again"
_REPEATING_CODES = {
    "collective_mismatch": "the script makes its ranks issue different calls",
    "feature_order": _SET_UP_AGAIN,
    "model_mismatch": _SET_UP_AGAIN,
    "plan_mismatch": _SET_UP_AGAIN,
    "no_plan": "the planner would be given the same tables and memory",
}
# Python raises these for mistakes in the code. Most others may come from a file or a service too.
_MISTAKES = (
    "ImportError",
    "IndentationError",
    "ModuleNotFoundError",
    "NameError",
    "NotImplementedError",
    "SyntaxError",
    "UnboundLocalError",
)


class Restart(msgspec.Struct, kw_only=True):
    helps: str
    reason: str
    exclude_hosts: list[str] = []
    follows: str | None = None  # step, host or rank


def advise(
    record: Record, findings: list[Finding], findings_of: Callable[[Record], list[Finding]]
) -> Restart | None:
    """Adds its answer to the latest failure's evidence too. `findings_of` reads other runs."""
    causes = list(_causes(record, findings))
    if not causes:
        return None
    outcome, cause = causes[0]
    latest, *earlier = [_describe(record, *pair) for pair in causes]
    is_stop = cause.code == "killed" and bool(outcome.stop_signal) and not cause.ranks
    if not (record.is_running or is_stop):
        for other in recurrence.earlier_runs(record):
            with contextlib.suppress(RunError):  # its merged file is damaged
                for pair in _causes(other, findings_of(other)):
                    earlier.append(_describe(other, *pair)._replace(name=other.path.name))
    pattern = None if is_stop else recurrence.recurrence(latest, earlier)
    if pattern:
        cause.evidence = [*cause.evidence, _pattern_text(pattern, latest)]
    is_over = outcome.failed or outcome.stop_signal or not record.is_running
    if outcome is not record.derived(endings.by_attempt)[-1] or not is_over:
        return None
    if is_stop:
        restart = Restart(helps=YES, reason="the job was stopped from outside, and had not failed")
    else:
        restart = _judge(cause, latest, pattern)
    restart.follows = pattern.follows if pattern else None
    without = f" without {listing(restart.exclude_hosts)}" if restart.exclude_hosts else ""
    joint = ":" if restart.helps == UNKNOWN else ", since"
    text = f"{OF_RESTART} {_OPENINGS[restart.helps]}{without}{joint} {restart.reason}."
    cause.evidence = [*cause.evidence, text]
    return restart


def _causes(record: Record, findings: list[Finding]) -> Iterator[tuple[Outcome, Finding]]:
    """Yields the first error of each attempt that failed, the latest attempt first."""
    for outcome in reversed(record.derived(endings.by_attempt)):
        errors = [f for f in findings if f.attempt == outcome.attempt.number and was_an_error(f)]
        has_ended_badly = any(error.code in ("killed", "hang") for error in errors)
        if errors and (outcome.failed or has_ended_badly):
            yield outcome, errors[0]


def _describe(record: Record, outcome: Outcome, cause: Finding) -> Failed:
    blamed = [outcome.ranks[rank] for rank in cause.ranks if rank in outcome.ranks]
    raised = [ending.failure.data for ending in blamed if ending.failure]
    error = " ".join([raised[0].type, *raised[0].stack[-1:]]) if raised else ""
    if outcome.launch_failure:
        error = outcome.launch_failure.type
    return Failed(
        name=f"attempt {outcome.attempt.number}",
        command=record.manifest.command,
        code=cause.code,
        error=error,
        step=cause.step,
        ranks=frozenset(cause.ranks),
        hosts=frozenset(ending.host for ending in blamed) & outcome.attempt.hosts.keys(),
        world_size=outcome.attempt.world_size,
        all_hosts=frozenset(outcome.attempt.hosts),
        is_hardware=cause.code == hardware_fault.CODE,
    )


def _pattern_text(pattern: Recurrence, latest: Failed) -> str:
    others = listing(dict.fromkeys(pattern.earlier), most=3)
    if pattern.follows == STEP:
        return f"{OF_PATTERN} {others} failed in the same way {at_step(latest.step)}."
    if pattern.follows != HOST:
        return f"{OF_PATTERN} {name_ranks(pattern.ranks)} also failed in {others}."
    if pattern.ranks:
        return (
            f"{OF_PATTERN} {name_ranks(pattern.ranks)} on host {pattern.hosts[0]} also failed in"
            f" {others}, so either the host or the rank may be at fault."
        )
    return f"{OF_PATTERN} host {pattern.hosts[0]} also failed in {others}."


def _judge(cause: Finding, latest: Failed, pattern: Recurrence | None) -> Restart:
    error_type = latest.error.partition(" ")[0]
    if latest.is_hardware:
        must_exclude = pattern or cause.advice.startswith(hardware_fault.EXCLUDE)
        hosts = sorted(latest.hosts) if must_exclude else []
        return Restart(helps=YES, reason="the hardware was at fault", exclude_hosts=hosts)
    if cause.code in _REPEATING_CODES:
        return Restart(helps=NO, reason=_REPEATING_CODES[cause.code])
    if cause.code == "out_of_memory" and cause.advice != END_OTHER_PROCESSES:
        return Restart(helps=NO, reason="the job would ask for the same memory again")
    if cause.code == "crash" and error_type in _MISTAKES:
        return Restart(helps=NO, reason=f"{error_type} comes from the code or its installation")
    if not pattern:
        return Restart(
            helps=UNKNOWN, reason="the record does not show whether the failure would recur"
        )
    if pattern.follows == STEP:
        return Restart(helps=NO, reason="the same failure has come back at the same point")
    if pattern.follows == HOST and not pattern.ranks:
        return Restart(
            helps=YES,
            reason="the failures keep happening on that host",
            exclude_hosts=pattern.hosts,
        )
    return Restart(
        helps=UNKNOWN,
        reason="run that rank on another host, to see whether the failure moves with it",
    )
