import click

from distlog.check import trials
from distlog.cli import terminal

_COLOURS = {trials.PASSED: "green", trials.FAILED: "red"}


@click.command("check")
@terminal.json_option
def command(as_json: bool) -> int:
    """Try distlog on this machine with small real jobs. Exits with 1 if a check fails."""
    results = []
    for result in trials.run_all():
        results.append(result)
        if not as_json:
            label = f"{result.outcome:8} {result.name:17} "
            terminal.say(result.detail, label, fg=_COLOURS.get(result.outcome))
    if as_json:
        terminal.print_json({"checks": results})
    return int(any(result.outcome == trials.FAILED for result in results))
