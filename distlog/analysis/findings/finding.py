"""Every check returns `Finding`s, and this module lays them out as text."""

import textwrap

import msgspec

from distlog.analysis.failures.stack_text import brief
from distlog.merge.lines import printable

ERROR, WARNING, NOTE = SEVERITIES = ("error", "warning", "note")
OF_CHECKPOINTS, OF_RESTART, OF_PATTERN, OF_CAUSE = "Checkpoint:", "Restart:", "Pattern:", "Cause:"
_ALWAYS_SHOWN = ("Victims:", OF_PATTERN, OF_CAUSE, OF_CHECKPOINTS, OF_RESTART)
_WIDTH = 91  # 100 columns, with "distlog: " in front
_VERDICT_EVIDENCE = 3


class Finding(msgspec.Struct, kw_only=True):
    code: str
    severity: str
    ranks: list[int] = []  # the ranks at fault, not their victims
    tables: list[str] = []
    step: int | None = None
    attempt: int = 0
    summary: str
    evidence: list[str] = []
    advice: str = ""

    def of_attempt(self, number: int, attempts: int) -> "Finding":
        summary = f"In attempt {number}, {self.summary}" if attempts > 1 else self.summary
        return msgspec.structs.replace(self, attempt=number, summary=summary)


def wrap(text: str, indent: str = "", width: int = _WIDTH) -> str:
    """Wraps prose. Text of several lines is a stack or code, and stays as it is."""
    if "\n" in text:
        return textwrap.indent(printable(text), indent)
    hanging = " " * max(len(indent), 2)
    options = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(
        printable(text),
        width,
        initial_indent=indent,
        subsequent_indent=hanging,
        **options,  # type: ignore[arg-type]
    )


def verdict(findings: list[Finding]) -> str:
    """Describes the first finding briefly, for the job's console."""
    first, *others = findings
    lines = [wrap(f"{first.severity}: {first.code}: {first.summary}")]
    if first.severity == ERROR or first.code == "hang":
        for number, item in enumerate(first.evidence):
            if number < _VERDICT_EVIDENCE or item.startswith(_ALWAYS_SHOWN):
                lines.append(wrap(brief(item), "  "))
        lines.append(wrap(first.advice, "  "))
    if others:
        lines.append(wrap("also: " + ", ".join(dict.fromkeys(other.code for other in others))))
    return "\n".join(lines)
