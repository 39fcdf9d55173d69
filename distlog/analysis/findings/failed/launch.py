"""Says why a launcher gave up before it started a rank: a hang at the rendezvous, or an error."""

import re

from distlog.analysis.findings.finding import ERROR, Finding
from distlog.analysis.wording import count, listing
from distlog.events.job import LaunchFailure
from distlog.events.ranks import format_ranks, name_ranks

_JOINED = re.compile(r"(\d+)/\d+ clients joined")
_NO_ANSWER = re.compile(r"client socket has (timed out|failed to connect)", re.IGNORECASE)
_SAME_MEETING = "Check that every node was started, with the same endpoint, --rdzv-id and --nnodes."


def finding(failure: LaunchFailure, launcher: str) -> Finding:
    said = f"{failure.type}: {failure.message.strip()}".removesuffix(": ")[:600]
    found = Finding(
        code="killed" if failure.type == "SignalException" else "crash",
        severity=ERROR,
        summary=f"{launcher} on {failure.host} gave up before it started a rank: {said}",
        evidence=[f"Nodes that had arrived: {listing(failure.arrived, 12)}."]
        if failure.arrived
        else [],
        advice=f"Fix this error in {launcher}'s own command or host.",
    )
    if "address already in use" in said.lower():
        found.advice = (
            "Another job is using that port. Give torchrun a free port, or use --standalone."
        )
    elif told := _missing_nodes(failure):
        nodes, what = told
        size = failure.ranks_per_node
        found.code, found.advice = "hang", _SAME_MEETING
        found.ranks = [node * size + local for node in nodes for local in range(size)]
        named = f"node{'s' if nodes[1:] else ''} {format_ranks(nodes)}"
        who = f"{named} ({name_ranks(found.ranks)}) never reached the rendezvous: " if nodes else ""
        found.summary = f"{who}{what}."
        found.evidence.append(f"{launcher} on {failure.host} raised {said}")
    return found


def _missing_nodes(failure: LaunchFailure) -> tuple[list[int], str] | None:
    """Returns the missing nodes, where they can be told, and what this node saw."""
    joined = _JOINED.search(failure.message)
    if joined or failure.type == "RendezvousTimeoutError":
        arrived = int(joined[1]) if joined else len(failure.arrived)
        is_alone = arrived == 1 and failure.node is not None
        nodes = [node for node in range(failure.nodes) if node != failure.node] if is_alone else []
        return nodes, f"only {arrived} of {count(failure.nodes, 'node')} arrived in time"
    if _NO_ANSWER.search(failure.message):
        return [], (
            "nobody answered at the rendezvous: node 0 never started it, or cannot be reached"
        )
    return None
