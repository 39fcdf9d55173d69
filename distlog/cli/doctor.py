import click

from distlog.analysis.failures import endings
from distlog.analysis.findings import UNKNOWN, Checked, examine, quick_diagnosis, unchecked_text
from distlog.analysis.findings.finding import ERROR, WARNING, Finding
from distlog.analysis.locate import find_run
from distlog.analysis.wording import listing
from distlog.cli import terminal
from distlog.merge.merged import as_they_stand

_LINKED_CODES = 3  # more would not fit in one line


@click.command("doctor")
@terminal.run_argument
@terminal.json_option
def command(run: str | None, as_json: bool) -> int:
    """Say what went wrong, the root cause first. Exits with 1 if a finding is an error."""
    spools = as_they_stand(find_run(run))
    if not (diagnosis := quick_diagnosis(spools)):
        record = terminal.open_record(spools)
        diagnosis = examine(record)
        if not (diagnosis.findings or as_json):
            name = f"{record.manifest.id} ({endings.status(record)})"
            terminal.say(f"No findings in {name}{unchecked_text(diagnosis.checked)}.")
    if as_json:
        terminal.print_json(diagnosis)
    else:
        _print_findings(diagnosis.findings)
        _point_to_rules(diagnosis.findings)
        _print_checked(diagnosis.checked)
    return int(any(finding.severity == ERROR for finding in diagnosis.findings))


def _point_to_rules(findings: list[Finding]) -> None:
    """Names the repository, since an installed package has no docs."""
    if codes := list(dict.fromkeys(finding.code for finding in findings)):
        anchors = ", ".join(f"#{code}" for code in codes[:_LINKED_CODES])
        click.echo()
        terminal.say(f"rules, in distlog's repository: docs/findings.md{anchors}", dim=True)


def _print_checked(checked: list[Checked]) -> None:
    if clear := [check for check in checked if check.compared]:
        click.echo()
        terminal.say("checked, and clear:", dim=True)
        width = max(len(check.code) for check in clear)
        for check in clear:
            terminal.say(check.compared, f"  {check.code:{width}}  ", dim=True)
    unknown = [check for check in checked if check.outcome == UNKNOWN]
    for reason in dict.fromkeys(check.reason for check in unknown):
        codes = listing(check.code for check in unknown if check.reason == reason)
        terminal.say(f"not checked: {codes}, since {reason}.", dim=True)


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
