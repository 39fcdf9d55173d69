"""Gives a straggler its cause, where its GPU ran at a lower clock than the others."""

import statistics

from distlog.analysis.findings.finding import Finding
from distlog.analysis.hardware import figures
from distlog.analysis.hardware.throttled import is_throttled
from distlog.analysis.record import Record
from distlog.analysis.wording import count, listing


def with_gpu_cause(finding: Finding, record: Record) -> Finding:
    gpus = [gpu for gpu in figures.of_attempt(record, finding.attempt) if gpu.clock_mhz]
    peers = [gpu.clock_mhz or 0 for gpu in gpus if gpu.rank not in finding.ranks]
    if not peers:
        return finding
    usual_mhz = statistics.median(peers)
    slowed = [gpu for gpu in gpus if gpu.rank in finding.ranks and is_throttled(gpu, usual_mhz)]
    if not slowed:
        return finding
    worst = min(slowed, key=lambda gpu: gpu.slowed_clock_mhz or 0)
    attempt = record.manifest.attempt(finding.attempt)
    ranks = {gpu.rank for gpu in slowed}
    hosts = [host for host, there in attempt.hosts.items() if ranks.intersection(there)]
    heat = f", at up to {worst.celsius} C" if worst.celsius else ""
    finding.summary += f" The GPU of rank {worst.rank} is throttled{heat}."
    finding.evidence.insert(
        0,
        f"GPU {worst.gpu} ran at {worst.slowed_clock_mhz:,.0f} MHz, and the others at"
        f" {usual_mhz:,.0f} MHz, in {worst.slowed_share:.0%} of {count(worst.samples, 'sample')}."
        f" The driver gives this reason: {listing(worst.slowed_by)}.",
    )
    finding.advice = (
        f"Exclude {listing(hosts) or 'that host'}, or have its cooling and power limit checked."
    )
    return finding
