"""Makes the top of the page: the verdict, the findings and the run in figures."""

import collections
import shlex

import msgspec

from distlog.analysis import wording
from distlog.analysis.findings import CLEAR, UNKNOWN, diagnose, examine
from distlog.analysis.findings.finding import ERROR, NOTE, Finding
from distlog.analysis.layout import axes
from distlog.analysis.layout.throughput import throughput
from distlog.analysis.plans import current_plan
from distlog.analysis.record import Record
from distlog.analysis.summary import Summary
from distlog.analysis.timing import split
from distlog.events.ranks import format_ranks
from distlog.report.blocks import Block, Row, Section, cut, facts, fit

_FINDINGS_BYTES = 300_000
_MOST_EVIDENCE, _MOST_HOSTS = 20, 16
_ENDS = ("crash", "killed", "hang")  # the findings that tell how a job ended


class Findings(Block):
    verdict: str
    tone: str  # error, warning, note or good
    findings: list[Finding]
    endings: tuple[str, ...] = _ENDS  # these lead to the log, also where the job got over them


class Tiles(Block):
    pairs: list[tuple[str, str]]


def section(record: Record, summary: Summary) -> Section:
    found = diagnose(record)
    kept = fit(map(_shortened, found), _FINDINGS_BYTES)
    blocks: list[Block] = [
        Findings(*_verdict(summary, found), kept),
        Tiles(_tiles(record, summary, found)),
    ]
    model = [("Model", ", ".join(summary.models)), ("Layout", axes.of_last_attempt(record).text)]
    if (known := facts(model)).pairs:
        blocks.append(known)
    blocks.append(facts(_details(summary), folded="Command, hosts and versions"))
    made = Section("findings", "Findings", blocks=blocks)
    _add_checks(made, record)
    if kept != found:
        made.left_out.append("Long findings are cut. `distlog doctor` prints them whole.")
    return made


def _add_checks(made: Section, record: Record) -> None:
    """Lists what `doctor` does: what each clear check compared, and why the others are unknown."""
    checked = record.derived(examine).checked
    clear = [Row([c.code, CLEAR, cut(c.compared)]) for c in checked if c.compared]
    unknown = [Row([c.code, "not checked", cut(c.reason)]) for c in checked if c.outcome == UNKNOWN]
    title = f"Checks: {len(clear)} clear, {len(unknown)} not checked"
    columns = ["Check", "Outcome", "What it compared, or why it could not"]
    made.add_grid(title, columns, clear + unknown, command="distlog doctor", folded=True)


def _tiles(record: Record, summary: Summary, findings: list[Finding]) -> list[tuple[str, str]]:
    """Steps count from 0, so their number would seem to contradict the step of a failure."""
    figures = headline_figures(record, summary)
    last = record.manifest.attempts[-1].number
    ends = [f for f in findings if (f.attempt, f.severity) == (last, ERROR) and f.code in _ENDS]
    tiles = [(name, text) for name, text in figures.items() if text]
    steps = ("Last attempt's steps" if summary.attempts > 1 else "Steps", figures["Steps"])
    if summary.status == "failed" and ends and ends[0].step is not None:
        steps = ("Failed at step", str(ends[0].step))
    return [steps if name == "Steps" else (name, text) for name, text in tiles]


def _shortened(finding: Finding) -> Finding:
    evidence = [cut(item) for item in finding.evidence[:_MOST_EVIDENCE]]
    return msgspec.structs.replace(finding, summary=cut(finding.summary), evidence=evidence)


def _verdict(summary: Summary, findings: list[Finding]) -> tuple[str, str]:
    outcome = {
        "succeeded": "The job succeeded",
        "failed": "The job failed",
        "stopped": "The job was stopped",
        "running": "The job is still running",
    }.get(summary.status, "How the job ended is unknown")
    counts = collections.Counter(finding.severity for finding in findings)
    listed = wording.listing(wording.count(amount, name) for name, amount in counts.items())
    tone = findings[0].severity if findings else NOTE
    if tone == NOTE:
        tone = {"succeeded": "good", "failed": "error"}.get(summary.status, NOTE)
    return f"{outcome}, with {listed or 'no findings'}.", tone


def headline_figures(record: Record, summary: Summary) -> dict[str, str]:
    """A figure that the run lacks is empty."""
    pace, sourced = split.of_last_attempt(record).median_step_ms, current_plan(record)
    rates = throughput(record, record.manifest.attempts[-1].number)
    unfinished = "growing" if summary.status == "running" else "incomplete"
    return {
        "Ranks": f"{summary.world_size:,}",
        "Attempts": f"{summary.attempts:,}" if summary.attempts > 1 else "",
        "Duration": wording.duration(summary.duration_seconds),
        "Steps": f"{summary.steps:,}" if summary.steps else "",
        "Median step": f"{wording.number(pace)} ms" if pace else "",
        "Tokens a second": wording.number(tokens) if (tokens := rates.tokens_per_second) else "",
        "MFU, estimated": f"{rates.mfu:.1%}" if rates.mfu else "",
        "Tables": f"{len(sourced.configs) + len(sourced.unsharded):,}" if sourced else "",
        "Record": "complete" if summary.complete else unfinished,
    }


def _details(summary: Summary) -> list[tuple[str, str]]:
    hosts = (f"{host} ({format_ranks(ranks)})" for host, ranks in summary.hosts.items())
    return [
        ("Command", shlex.join(summary.command)),
        ("Hosts", wording.listing(hosts, _MOST_HOSTS)),
        ("Exit codes", wording.exit_codes(summary.exit_codes)),
        ("Pipeline", ", ".join(dict.fromkeys(pipeline["name"] for pipeline in summary.pipelines))),
        ("Versions", ", ".join(" ".join(pair) for pair in summary.versions.items())),
        ("Events", f"{summary.events:,}"),
    ]
