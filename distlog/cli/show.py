import collections
import shlex
import time

import click

from distlog.analysis import wording
from distlog.analysis.findings import diagnose, examine, unchecked_text
from distlog.analysis.integrations import ATTACHED, DISABLED, UNAVAILABLE
from distlog.analysis.layout import axes
from distlog.analysis.plans import current_plan, whole_model
from distlog.analysis.record import Record
from distlog.analysis.summary import Summary, summarise
from distlog.analysis.timing import split
from distlog.analysis.training import remapping
from distlog.analysis.training.evictions import evictions
from distlog.cli import terminal
from distlog.cli.doctor import headline
from distlog.cli.plan_text import partitioner_text
from distlog.events.ranks import format_ranks


@click.command("show")
@terminal.run_argument
@terminal.json_option
def command(run: str | None, as_json: bool) -> None:
    """Summarise a run."""
    record = terminal.open_record(run)
    summary = summarise(record)
    if as_json:
        terminal.print_json(summary)
        return
    started = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(summary.started))
    took = wording.duration(summary.duration_seconds)
    terminal.say(f"{summary.name}: {summary.status}, started {started}, {took}", bold=True)
    terminal.fields([*_job(record, summary), *_model(record, summary), *_integrations(summary)])
    findings = diagnose(record)
    click.echo()
    for finding in findings[:5]:
        headline(finding)
    if not findings:
        terminal.say(f"No findings{unchecked_text(record.derived(examine).checked)}.")
    commands = {
        "doctor": findings,
        "plan": current_plan(record),
        "evictions": record.derived(evictions),
    }
    useful = [name for name, content in commands.items() if content]
    terminal.say("next: " + "; ".join(f"distlog {name}" for name in [*useful, "logs"]))


def _job(record: Record, summary: Summary) -> list[tuple[str, str]]:
    hosts = [f"{host} ({format_ranks(ranks)})" for host, ranks in summary.hosts.items()]
    step_ms = split.of_last_attempt(record).median_step_ms
    pace = f", {wording.number(step_ms)} ms each" if step_ms else ""
    state = "complete" if summary.complete else "incomplete"
    in_slurm = summary.slurm_job_id is not None
    return [
        ("run", summary.path),
        ("command", shlex.join(summary.command)),
        ("versions", ", ".join(f"{name} {version}" for name, version in summary.versions.items())),
        ("hot core", f"in {summary.hot_core}" if summary.hot_core else ""),
        ("ranks", f"{summary.world_size} on {wording.listing(hosts) or 'unknown hosts'}"),
        ("Slurm", f"job {summary.slurm_job_id} on {summary.slurm_nodes}" if in_slurm else ""),
        ("attempts", str(summary.attempts) if summary.attempts > 1 else ""),
        ("exit codes", wording.exit_codes(summary.exit_codes)),
        ("steps", f"{summary.steps:,}{pace}" if summary.steps else ""),
        ("record", f"{summary.events:,} events in {record.manifest.rows:,} rows, {state}"),
    ]


def _integrations(summary: Summary) -> list[tuple[str, str]]:
    def named(state: str) -> str:
        chosen = [known for known in summary.integrations if known.state == state]
        return ", ".join(f"{i.name} ({i.reason})" if i.reason else i.name for i in chosen)

    if not summary.integrations:  # the run has no list of them
        return [(UNAVAILABLE, ", ".join(summary.unavailable_hooks))]
    attached = sum(known.state == ATTACHED for known in summary.integrations)
    counted = f"{wording.count(attached, 'integration')}; --json lists them" if attached else ""
    return [(ATTACHED, counted), *((state, named(state)) for state in (UNAVAILABLE, DISABLED))]


def _model(record: Record, summary: Summary) -> list[tuple[str, str]]:
    lines = [("model", ", ".join(summary.models)), ("layout", axes.of_last_attempt(record).text)]
    if sourced := current_plan(record):
        plan = whole_model.with_unsharded(sourced)
        types = collections.Counter(table.sharding_type for table in plan.tables)
        counted = ", ".join(f"{amount} {name}" for name, amount in types.most_common())
        tables = f"{wording.count(len(plan.tables), 'table')}: {counted}"
        lines.append(("plan", "none was found" if sourced.plan.error else tables))
        lines += whole_model.described(sourced)
        lines.append(("partitioner", partitioner_text(sourced.plan)))
    for pipeline in summary.pipelines[:3]:
        given = {name: value for name, value in pipeline["arguments"].items() if value}
        lines.append(("pipeline", f"{pipeline['name']}({terminal.arguments_text(given)})"))
    for itep in summary.itep:
        state = f"on, every {itep['pruning_interval']} steps" if itep["enabled"] else "off"
        lines.append(("ITEP", f"{state}, for {wording.listing(t['name'] for t in itep['tables'])}"))
    evicted = [
        f"{table.evicted_rows:,} rows of {table.name}" for table in record.derived(evictions)
    ]
    return [*lines, *remapping.described(record), ("evicted", wording.listing(evicted))]
