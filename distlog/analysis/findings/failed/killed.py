"""killed: a signal ended a rank, or the whole job."""

import collections
from collections.abc import Iterator

from distlog.analysis.failures.endings import Outcome
from distlog.analysis.failures.rank_ending import Ending
from distlog.analysis.failures.stack_text import stack_text, user_line
from distlog.analysis.findings.failed.crash import Timed, last_lines, who
from distlog.analysis.findings.finding import ERROR, Finding
from distlog.analysis.record import Record
from distlog.analysis.wording import at_step, signal_name, size
from distlog.events.ranks import name_ranks

_FAULTS = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT")
_UNKNOWN = "an unknown signal"  # only a process's parent, or a new kernel, tells which it was
_UNTRACED = ("SIGKILL", _UNKNOWN)
_NEARLY_FULL = 0.9
_AFTER = {
    "time limit": "Ask for more time with --time, or save a checkpoint in time and resume from it.",
    "preemption": "Save checkpoints, and submit the job with --requeue.",
}


def ranks(record: Record, outcome: Outcome) -> Iterator[Timed]:
    groups = collections.defaultdict(list)
    for ending in outcome.ranks.values():
        name = signal_name(ending.code) if ending.code else _UNKNOWN
        # A rank may crash while the launcher stops it. The launcher never sends these signals.
        by_itself = not ending.stopped_by_launcher or name in _FAULTS[:-1]
        explained = ending.failure or ending.trouble
        in_time = outcome.before_stop(ending, ending.exit_time)
        has_died = ending.exit and (ending.code is None or ending.code < 0)
        if has_died and by_itself and in_time and not explained:
            groups[name].append(ending)
    for name, endings in groups.items():
        first = min(endings, key=lambda ending: ending.exit_time or 0)
        finding = _finding(name, endings, first)
        # Native code says why it aborts, and the user's own faulthandler prints its stack.
        has_no_stack = first.exit and not first.exit.fault_stack
        if name == "SIGABRT" or (name in _FAULTS and has_no_stack):
            finding.evidence[1:1] = last_lines(record, outcome, first.rank)
        if first.abort_message:
            finding.summary = f"{finding.summary.removesuffix('.')}: {first.abort_message[:300]}"
            finding.advice = "Start from that message, with which native code aborted the process."
        elif name == "SIGABRT" and has_no_stack:
            finding.advice = (
                "A native thread aborted, and said why on stderr. distlog records the message only"
                " if stderr is a file, or under torchrun --tee 3."
            )
        is_order_known = outcome.attempt.launcher_abilities.sees_exit_codes
        if name in _UNTRACED and len(endings) > 1 and not is_order_known:
            finding.ranks = []
            finding.evidence.append(
                "The ranks died together, so none is named. The whole job may have been killed, or"
                f" one rank and then the rest. Rank {first.rank} was the first to be found dead."
            )
        yield first.exit_time or 0, finding


def _finding(name: str, endings: list[Ending], first: Ending) -> Finding:
    seen = first.snapshot
    memory, out_of_memory = _memory(first)
    evidence, reason = [], "."
    if first.exit and first.exit.fault_stack:
        evidence.append(stack_text("The Python stack at the signal:", first.exit.fault_stack))
    if name in _FAULTS:
        advice = "Native code failed under the last line of the stack; check that call's inputs."
        if not evidence:
            advice = "Native code failed, perhaps in a thread of its own: read the rank's stderr."
    elif name in _UNTRACED and out_of_memory:
        reason = ", most likely for lack of memory."
        advice = "Use fewer DataLoader workers or smaller host tables, or ask for more memory."
    else:
        advice = "Check the scheduler's log and `dmesg` on that host to find what sent the signal."
        if name in _UNTRACED and out_of_memory is False:
            memory.append(
                "Memory was not short at the last sample, and the kernel reported no OOM."
            )
    if name == _UNKNOWN:
        evidence.append("The process left no trace, as with SIGKILL or an `exit()` in native code.")
    evidence += memory
    if seen and seen.stack and not (first.exit and first.exit.fault_stack):
        evidence.append(stack_text("Last seen, up to a second earlier, at:", seen.stack))
    return Finding(
        code="killed",
        severity=ERROR,
        ranks=[ending.rank for ending in endings],
        step=first.step,
        summary=f"{who(endings)} died of {name} {at_step(first.step)}{reason}",
        evidence=evidence,
        advice=advice,
    )


def _memory(ending: Ending) -> tuple[list[str], bool | None]:
    """Returns the last samples in words, and whether they point to a lack of memory."""
    parts, short = [], None
    seen = ending.snapshot
    if ending.memory and ending.memory.samples:
        last = ending.memory.samples[-1]
        trend = " -> ".join(size(sample.rss_bytes) for sample in ending.memory.samples[-3:])
        parts.append(f"process {trend}")
        parts.append(
            f"{last.limited_by} {size(last.available_bytes)} free of {size(last.limit_bytes)}"
        )
        short = last.available_bytes < last.limit_bytes * (1 - _NEARLY_FULL)
    elif seen:
        parts.append(f"process {size(seen.peak_rss_bytes)} at its peak")
    if seen and seen.cuda_reserved_bytes is not None:
        allocated, reserved = size(seen.cuda_allocated_bytes), size(seen.cuda_reserved_bytes)
        parts.append(f"CUDA allocator {allocated} in use of {reserved} reserved")
    if ending.memory and ending.memory.oom_kills:
        parts.append("the kernel's OOM killer ran during the job")
        short = True
    return [f"Last memory samples: {'; '.join(parts)}."] if parts else [], short


def from_outside(outcome: Outcome, severity: str, stacks: list[str]) -> Finding:
    steps = [ending.step for ending in outcome.ranks.values() if ending.step is not None]
    step = min(steps, default=None)
    signalled = [ending for ending in outcome.ranks.values() if ending.launcher_signalled]
    target = "the job as a whole"
    if 0 < len(signalled) < len(outcome.ranks):
        target = f"the launcher of {who(signalled)}"
    finding = Finding(
        code="killed",
        severity=severity,
        step=step,
        summary=f"the job was stopped from outside by {outcome.stop_signal} {at_step(step)}. No"
        " rank is to blame.",
        evidence=[f"The signal went to {target}, not to one rank.", *stacks],
        advice="If you did not stop the job, look for a time limit or a preemption in the"
        " scheduler's log.",
    )
    if outcome.stop_cause and outcome.slurm:
        finding.summary += f" Slurm ended job {outcome.slurm.id} for its {outcome.stop_cause}."
        finding.advice = _AFTER[outcome.stop_cause]
    _add_grace_period(finding, outcome)
    return finding


def _add_grace_period(finding: Finding, outcome: Outcome) -> None:
    """Adds the ranks that got SIGKILL because their signal handler took too long."""
    cut = [e for e in outcome.ranks.values() if e.code == -9 and e.stopped_by_launcher]
    has_agent = outcome.attempt.launcher_abilities.sees_exit_codes
    if not (has_agent and cut and cut[0].exit_time and outcome.stop_time):
        return
    seen = cut[0].snapshot
    inside = f", in {line}" if seen and (line := user_line(seen.stack)) else ""
    finding.summary += (
        f" The launcher's grace period of about {cut[0].exit_time - outcome.stop_time:.0f} s then"
        f" ran out, so the launcher killed {name_ranks(ending.rank for ending in cut)}{inside}."
    )
    finding.advice = (
        "Anything that the signal handler was saving is unfinished. Make the handler quicker, or"
        " give it more time with torchrun --shutdown-timeout and the scheduler's own grace period."
    )


def with_launcher(outcome: Outcome) -> Iterator[Finding]:
    """Reports the ranks that died with their launcher, so that no exit was recorded."""
    gone = [e for e in outcome.ranks.values() if e.state and not e.exit and not e.finished]
    has_agent = outcome.attempt.launcher_abilities.runs_node_process
    is_whole_job = len(gone) == len(outcome.ranks) > 1
    if gone and (has_agent or is_whole_job) and not outcome.attempt.exit_codes:
        and_launcher = ", and so does the launcher's" if has_agent else ""
        memory, is_short = max(map(_memory, gone), key=lambda told: bool(told[1]))
        reason = ", for lack of memory" if is_short else ""
        yield Finding(
            code="killed",
            severity=ERROR,
            step=gone[0].step,
            summary=f"the record of {who(gone)} stops {at_step(gone[0].step)}{and_launcher}: the"
            f" job was most likely killed as a whole{reason}.",
            evidence=[*memory, "A copy of a run that is still going looks the same."],
            advice="Look for a memory limit, a time limit or a lost host in the scheduler's log.",
        )


def by_launcher(outcome: Outcome) -> Finding:
    stopped = [ending for ending in outcome.ranks.values() if ending.failed]
    return Finding(
        code="killed",
        severity=ERROR,
        step=stopped[0].step,
        summary=f"the launcher stopped {who(stopped)} {at_step(stopped[0].step)}, though no rank"
        " in this record had failed.",
        evidence=[
            "A launcher stops its ranks when it loses the rendezvous, or when nodes join or leave."
        ],
        advice="Read the launcher's own error. If other nodes kept records of their own,"
        " `distlog merge DIR...` adds them.",
    )
