import click

from distlog.analysis import endings
from distlog.analysis.findings import diagnose
from distlog.analysis.findings.finding import ERROR, WARNING, Finding
from distlog.cli import terminal


@click.command("doctor")
@terminal.run_argument
@terminal.json_option
def command(run: str | None, as_json: bool) -> int:
    """Say what went wrong, the root cause first. Exits with 1 if a finding is an error."""
    record = terminal.open_record(run)
    findings = diagnose(record)
    if as_json:
        terminal.print_json({"findings": findings})
    elif not findings:
        terminal.say(f"No findings in {record.manifest.id} ({endings.status(record)}).")
    for number, finding in enumerate([] if as_json else findings):
        if number:
            click.echo()
        headline(finding)
        for item in finding.evidence:
            terminal.say(item, "  ")
        terminal.say(finding.advice, "  " if "\n" in finding.advice else "  next: ")
    return int(any(finding.severity == ERROR for finding in findings))


def headline(finding: Finding) -> None:
    colour = {ERROR: "red", WARNING: "yellow"}.get(finding.severity)
    terminal.say(f"{finding.severity}: {finding.code}: {finding.summary}", fg=colour)
