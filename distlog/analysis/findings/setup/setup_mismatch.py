"""setup_mismatch: nodes differ in code, versions, arguments or a setting that must agree."""

import collections
import re
from collections.abc import Iterator

from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.finding import NOTE, WARNING, Finding
from distlog.analysis.findings.sides import minority
from distlog.analysis.record import Record
from distlog.analysis.wording import listing
from distlog.events.job import Node
from distlog.events.ranks import name_ranks
from distlog.events.setup import NodeSetup
from distlog.merge.manifest import Attempt

# Interface names, log levels and the like rightly differ.
_MUST_AGREE = (
    *("NCCL_ALGO", "NCCL_PROTO", "NCCL_NET", "NCCL_IB_DISABLE", "NCCL_BUFFSIZE", "NCCL_CROSS_NIC"),
    *("NCCL_MIN_NCHANNELS", "NCCL_MAX_NCHANNELS", "NCCL_NVLS_ENABLE", "NCCL_COLLNET_ENABLE"),
    *("NCCL_SOCKET_FAMILY", "NCCL_SOCKET_NTHREADS", "NCCL_NSOCKS_PERTHREAD"),
    *("NCCL_IB_QPS_PER_CONNECTION", "GLOO_DEVICE_TRANSPORT"),
    *("TORCH_GLOO_LAZY_INIT", "TORCH_DIST_INIT_BARRIER"),
)
_NOT_COMPARED = ("torch-distlog", "torchx")
_OF_THE_NODE = re.compile(
    r"(^|[-_.])(ranks?|nodes?|machine|host(name)?|addr(ess)?|ip|port|url|method|dir|path|file|root"
    r"|folder|log\w*|out(put)?|id|idx|index|name|tag|role|gpus?|devices?|shard|part(ition)?|seed"
    r"|(num_?)?workers?|threads?|verbose|quiet|debug|wandb|tensorboard|progress|profile|save)"
    r"($|[-_.])",
    re.IGNORECASE,
)
_UNSET = "not set"
_SHOWN = 8
Views = dict[str, list[int]]  # the nodes, each by its first rank, that have each value


def find(record: Record) -> Iterator[Finding]:
    attempt = record.manifest.attempts[-1]
    events = record.typed(NodeSetup, attempt.number)
    setups = {rank: event.data for event in events for rank in event.ranks}
    if not (differences := _differences(dict(sorted(setups.items())))):
        return
    nodes = _nodes(record, attempt, list(setups))
    odd = sorted({first for views in differences.values() for first in minority(views.values())})

    def named(firsts: list[int]) -> str:
        hosts = listing(dict.fromkeys(nodes[first][0] for first in firsts), most=3)
        return f"{name_ranks(rank for first in firsts for rank in nodes[first][1])} on {hosts}"

    subject = "the nodes differ" if len(odd) == len(setups) else f"the node of {named(odd)} differs"
    has_roles = len({setup.script for setup in setups.values()}) > 1
    has_failed = any(attempt.exit_codes.values())
    yield Finding(
        code="setup_mismatch",
        # Scripts of different names may be meant to differ.
        severity=NOTE if has_roles and not has_failed else WARNING,
        ranks=sorted(rank for first in odd for rank in nodes[first][1]),
        attempt=attempt.number,
        summary=f"{subject} in {listing(differences)}.",
        evidence=[
            f"{what}: "
            + "; ".join(f"{value} for {named(holders)}" for value, holders in views.items())
            for what, views in list(differences.items())[:_SHOWN]
        ],
        advice="Start every node from the same code, environment and command.",
    )


def _nodes(record: Record, attempt: Attempt, firsts: list[int]) -> dict[int, tuple[str, list[int]]]:
    """Returns the host and the ranks of the node that each of `firsts` spoke for."""
    known = list(attempt.hosts.items())
    known += [(event.data.host, event.data.ranks) for event in record.typed(Node, attempt.number)]
    by_rank = {rank: (host, ranks) for host, ranks in known for rank in ranks}
    nodes = {first: by_rank.get(first, ("an unknown host", [first])) for first in firsts}
    speakers = set(firsts)
    return {
        first: (host, ranks if len(speakers.intersection(ranks)) == 1 else [first])
        for first, (host, ranks) in nodes.items()
    }


def _differences(setups: dict[int, NodeSetup]) -> dict[str, Views]:
    code = {rank: _code(setup) for rank, setup in setups.items()}
    settings = {rank: _settings(setup) for rank, setup in setups.items()}
    arguments = {rank: _arguments(setup.arguments) for rank, setup in setups.items()}
    # A package or module that only some nodes load says nothing, but a setting that is unset does.
    found = _compare(code, None) | _compare(settings, _UNSET)
    for flag, views in _compare(arguments, "not given").items():
        is_each_its_own = len(views) == len(setups) > 2
        counts_the_nodes = list(views) == [str(number) for number in range(len(setups))]
        has_paths = any("/" in value for value in views)
        if not (is_each_its_own or counts_the_nodes or has_paths):
            found[flag] = views
    return found


def _compare(by_rank: dict[int, dict[str, str]], absent: str | None) -> dict[str, Views]:
    found = {}
    for name in dict.fromkeys(name for values in by_rank.values() for name in values):
        views: Views = collections.defaultdict(list)
        for rank, values in by_rank.items():
            if (value := values.get(name, absent)) is not None:
                views[value].append(rank)
        if len(views) > 1:
            found[name] = views
    return found


def _code(setup: NodeSetup) -> dict[str, str]:
    found = {
        "the script" if name == "__main__" else f"the module {name}": f"digest {digest}"
        for name, digest in setup.digests.items()
    }
    if "the script" in found:
        found["the script"] = found["the script"].replace("digest", f"{setup.script} with digest")
    versions = {name: v for name, v in setup.versions.items() if name not in _NOT_COMPARED}
    if "python" in versions:
        versions["python"] = ".".join(versions["python"].split(".")[:2])
    return found | {f"the version of {name}": version for name, version in versions.items()}


def _settings(setup: NodeSetup) -> dict[str, str]:
    found = {name: value for name, value in setup.environment.items() if name in _MUST_AGREE}
    # This one adds collectives of its own.
    if setup.environment.get("TORCH_DISTRIBUTED_DEBUG", "").upper() == "DETAIL":
        found["TORCH_DISTRIBUTED_DEBUG"] = "DETAIL"
    return {name: value for name, value in found.items() if value not in ("", "0")}


def _arguments(words: list[str]) -> dict[str, str]:
    """Reads `--lr 1`, `--lr=1` and `lr=1`, and leaves out names that rightly differ by node."""
    found: dict[str, list[str]] = {}
    name = None
    for number, word in enumerate(words, start=1):
        is_flag = bool(re.match(r"--?[A-Za-z]", word))
        if is_flag or re.match(r"\+?[\w.]+=", word):
            name, has_value, value = word.partition("=")
            found[name] = [value] if has_value else []
            name = None if has_value else name
        elif name:
            found[name].append(word)
        else:
            found[str(number)] = [word]
    return {
        f"argument {name}": " ".join(values) or "given"
        for name, values in found.items()
        if not _OF_THE_NODE.search(name)
    }


def _setups_of_nodes(record: Record) -> facts.Lack | None:
    attempt = record.manifest.attempts[-1]
    recorded = sum(len(event.ranks) for event in record.typed(NodeSetup, attempt.number))
    launched = max((event.data.nodes for event in record.typed(Node, attempt.number)), default=1)
    nodes = max(recorded, launched, len(attempt.hosts))
    if nodes == 1 and not attempt.missing_ranks:
        return facts.Lack("the job has one node", is_needless=True)
    return facts.attached(record, "process.setup") or facts.require(
        recorded == nodes, "not every node recorded its setup"
    )


def _compared(record: Record) -> str:
    events = record.typed(NodeSetup, record.manifest.attempts[-1].number)
    nodes = sum(len(event.ranks) for event in events)
    return f"{nodes:,} nodes have the same code, arguments, versions and NCCL settings"


CHECK = Check(Stage.SET_UP, find, {"setup_mismatch": Scope((_setups_of_nodes,), _compared)})
