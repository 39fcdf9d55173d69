"""collective_mismatch: ranks made different calls at one position of a group."""

from collections.abc import Iterator

from distlog.analysis.collectives import comparing, describing, reading
from distlog.analysis.collectives.comparing import Clash
from distlog.analysis.collectives.history import Slip
from distlog.analysis.collectives.rank_calls import Call
from distlog.analysis.collectives.reading import Difference
from distlog.analysis.findings import counts, facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.failed.restarts import in_its_attempt
from distlog.analysis.findings.finding import ERROR, Finding
from distlog.analysis.findings.setup import bad_lengths
from distlog.analysis.record import Record
from distlog.analysis.wording import at_step, count, listing
from distlog.events.collectives import CallSite
from distlog.events.ranks import name_ranks

BOTH_ARE_NAMED = "Neither side is a majority or departed from its earlier steps, so both are named."
_SHOWN_SIDES = 4
_SEE = "`distlog collectives` shows the calls side by side."


def find(record: Record) -> Iterator[Finding]:
    for attempt, difference in reversed(record.derived(reading.differences).items()):
        if difference.ran_out:
            continue
        finding, cause = finding_of(difference), record.derived(bad_lengths.by_attempt).get(attempt)
        # The rank whose call looks odd is the one that was told to expect too many ids.
        if cause and (finding.step or 0) >= (cause.step or 0) - bad_lengths.STEPS_AHEAD:
            finding.ranks, finding.evidence = cause.ranks, finding.evidence[:1]
            finding.advice = (
                "Fix the batch's lengths first, since they most likely caused this mismatch."
            )
        yield in_its_attempt(finding, record, attempt)


def finding_of(difference: Difference) -> Finding:
    if difference.slip:
        return _of_slip(difference.slip, difference.clash)
    assert difference.clash
    return _of_clash(difference.clash)


def _of_clash(clash: Clash) -> Finding:
    ranks, reason = comparing.at_fault(clash)
    sides = sorted(clash.sides, key=lambda side: (side.ranks[0] not in ranks, len(side.ranks)))
    odd, usual = sides[0], sides[-1]
    # A rank that has skipped a call is a step further than where the others make it.
    steps = [side.call.step for side in sides]
    step = None if None in steps else min(step or 0 for step in steps)
    evidence = [f"The calls differ at position {clash.position:,} of {clash.group.title}."]
    if len(sides) > 2 or steps[0] != steps[-1]:
        evidence = [sides_in_words(clash)]
    if frames := describing.differing_frames(odd.call, usual.call):
        evidence.append(
            f"Their stacks first differ at {frames[0]} on {name_ranks(odd.ranks)}, and {frames[1]}"
            f" on {name_ranks(usual.ranks)}."
        )
    if reason == "pattern":
        evidence.append(f"In earlier steps, {name_ranks(ranks)} did not make this call here.")
    elif not reason:
        evidence.append(BOTH_ARE_NAMED)
    summary = (
        f"{at_step(step)}, {name_ranks(odd.ranks)} called {describing.whole(odd.call)}, where"
        f" {name_ranks(usual.ranks)} called {describing.whole(usual.call)}."
    )
    if (
        all(side.call.received >= 0 for side in sides)
        and len({s.call.made.dtype for s in sides}) == 1
    ):
        summary, ranks = _lopsided(clash, step), ranks if reason else []
    return Finding(
        code="collective_mismatch",
        severity=ERROR,
        ranks=ranks,
        step=step,
        summary=summary,
        evidence=evidence,
        advice=f"{_remedy(clash, odd.call, usual.call)} {_SEE}",
    )


def _lopsided(clash: Clash, step: int | None) -> str:
    calls = clash.group.at(clash.position).values()
    sent, expected = sum(call.values for call in calls), sum(call.received for call in calls)
    return (
        f"the split sizes of {describing.whole(clash.sides[0].call)} do not add up {at_step(step)}:"
        f" the ranks send {count(sent, 'value')} in all, and expect {expected:,}."
    )


def sides_in_words(clash: Clash) -> str:
    told = [
        f"{name_ranks(side.ranks)} called {describing.whole(side.call)} {at_step(side.call.step)}"
        for side in clash.sides[:_SHOWN_SIDES]
    ]
    if rest := [rank for side in clash.sides[_SHOWN_SIDES:] for rank in side.ranks]:
        told.append(f"{name_ranks(rest)} made other calls")
    return f"At position {clash.position:,} of {clash.group.title}, {'; '.join(told)}."


def _remedy(clash: Clash, odd: Call, usual: Call) -> str:
    is_users = describing.is_users_tensor(odd) and describing.is_users_tensor(usual)
    if clash.group.is_pair and is_users:
        return "Receive into a tensor of the size and type that is sent."
    if clash.group.is_pair:
        return (
            "A library makes these calls, so give it inputs of the shapes that it was set up for."
        )
    is_another_call = (odd.op, odd.made.site) != (usual.op, usual.made.site)
    if is_another_call or describing.differing_frames(odd, usual):
        advice = "Make this call on every rank of the group, or on none."
        if (odd.step or 0) < (usual.step or 0):  # the end of a list or a generator is not seen
            advice += (
                " If the call comes after the training loop, give every rank the same number of"
                " batches."
            )
        return advice
    if odd.made.root != usual.made.root:
        return "Pass the same root on every rank."
    if not is_users:
        return (
            "A library makes this call, so give every rank the same model and settings, and call"
            " the same modules in the same order."
        )
    if odd.made.dtype != usual.made.dtype:
        return "Pass the same dtype on every rank."
    return "Pass the same size on every rank: exchange the sizes first, and pad."


def _of_slip(slip: Slip, clash: Clash | None) -> Finding:
    who, peers = name_ranks(slip.ranks), name_ranks(slip.others or [slip.peer])
    if not slip.others:
        who = name_ranks(set(slip.ranks) - {slip.peer})
    done = [f"made {_calls(slip.more)}"] if slip.more else []
    done += [f"left out {_calls(slip.fewer)}"] if slip.fewer else []
    gap = slip.offsets[slip.ranks[0]] - slip.offsets[slip.peer]
    evidence = [
        f"From then on, {slip.group.title} paired calls of different steps. In the end, rank"
        f" {slip.ranks[0]} was {count(abs(gap), 'call')} {'ahead' if gap > 0 else 'behind'}."
    ]
    if clash:
        evidence.append(sides_in_words(clash))
    if not slip.others:
        evidence.append(BOTH_ARE_NAMED)
    skipped = any(made.issuer for made in slip.fewer)
    advice = "Make this call on every rank of the group, or on none."
    if skipped:
        advice = (
            "Skip a backward pass on all ranks or on none. An all_reduce of a flag lets them agree."
        )
    return Finding(
        code="collective_mismatch",
        severity=ERROR,
        ranks=slip.ranks,
        step=slip.step,
        summary=f"at step {slip.step}, {who} {' and '.join(done)}, unlike {peers}.",
        evidence=evidence,
        advice=f"{advice} {_SEE}",
    )


def _calls(sites: list[CallSite]) -> str:
    calls = (Call(0, None, made, 0, 0.0) for made in sites)
    return listing(dict.fromkeys(map(describing.whole, calls)), most=2)


def _compared(record: Record) -> str:
    return f"the ranks agree on the latest of {counts.collectives(record)}"


SCOPE = Scope((facts.several_ranks, facts.collectives), _compared)
CHECK = Check(Stage.DISAGREEMENT, find, {"collective_mismatch": SCOPE})
