import click

from distlog.analysis.failures import endings
from distlog.analysis.findings import UNKNOWN, examine
from distlog.analysis.findings.finding import ERROR, WARNING, Finding
from distlog.cli import terminal


@click.command("doctor")
@terminal.run_argument
@terminal.json_option
def command(run: str | None, as_json: bool) -> int:
    """Say what went wrong, the root cause first. Exits with 1 if a finding is an error."""
    record = terminal.open_record(run)
    diagnosis = examine(record)
    if as_json:
        terminal.print_json(diagnosis)
    else:
        if not diagnosis.findings:
            terminal.say(f"No findings in {record.manifest.id} ({endings.status(record)}).")
        _print_findings(diagnosis.findings)
        for check in diagnosis.checked:
            if check.outcome == UNKNOWN:
                terminal.say(f"not checked: {check.code}, since {check.reason}.", dim=True)
    return int(any(finding.severity == ERROR for finding in diagnosis.findings))


def _print_findings(findings: list[Finding]) -> None:
    for number, finding in enumerate(findings):
        if number:
            click.echo()
        headline(finding)
        for item in finding.evidence:
            terminal.say(item, "  ")
        terminal.say(finding.advice, "  " if "\n" in finding.advice else "  next: ")


def headline(finding: Finding) -> None:
    colour = {ERROR: "red", WARNING: "yellow"}.get(finding.severity)
    terminal.say(f"{finding.severity}: {finding.code}: {finding.summary}", fg=colour)
