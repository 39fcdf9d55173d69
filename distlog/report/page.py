"""Puts the sections, the style sheet and the scripts into one file."""

import base64
import hashlib
import re
import time
from importlib import resources

import jinja2
from markupsafe import Markup, escape
from plotly.offline import get_plotlyjs

from distlog.analysis.plans import current_plan
from distlog.analysis.record import Record
from distlog.analysis.summary import summarise
from distlog.events.ranks import format_ranks, name_ranks
from distlog.merge.lines import printable
from distlog.report import (
    collectives,
    comparison,
    evictions,
    gpus,
    ids,
    layers,
    loaders,
    log,
    metrics,
    overview,
    plan,
    ranks,
    tensors,
    timing,
)
from distlog.report.blocks import Chart, to_json

_SCRIPTS = ("elements.js", "charts.js", "lines.js", "readout.js", "tables.js", "log.js", "page.js")


def render(record: Record, against: Record | None = None) -> bytes:
    summary, sourced = summarise(record), current_plan(record)
    candidates = [
        overview.section(record, summary),
        collectives.section(record),
        comparison.section(against, record) if against else None,
        metrics.section(record, against),
        layers.section(record),
        timing.section(record),
        loaders.section(record),
        gpus.section(record),
        plan.section(record, sourced) if sourced else None,
        ranks.section(sourced.plan) if sourced else None,
        ids.section(record),
        evictions.section(record),
        tensors.section(record),
        log.section(record),
    ]
    sections = [section for section in candidates if section and section.blocks]
    scripts = ["\n".join(map(_asset, _SCRIPTS))]
    if any(isinstance(block, Chart) for section in sections for block in section.blocks):
        scripts.insert(0, get_plotlyjs())
    page = _templates().get_template("page.html.jinja")
    return page.render(
        summary=summary,
        started=time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(summary.started)),
        sections=sections,
        style=Markup(_asset("page.css")),
        scripts=[Markup(script) for script in scripts],
        hashes=" ".join(map(_hash, scripts)),
    ).encode(errors="backslashreplace")


def _asset(name: str) -> str:
    return (resources.files("distlog.report") / "assets" / name).read_text(encoding="utf-8")


def _hash(script: str) -> str:
    """The page's policy lets only these scripts run, whatever the run's text holds."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def _prose(text: str) -> Markup:
    """Escapes the text and sets `commands` as code.

    The backticks stay, as they may be the user's.
    """
    return Markup(re.sub(r"`[^`\n]+`", r"<code>\g<0></code>", str(escape(printable(text)))))


def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["json"] = lambda data: Markup(to_json(data).decode())
    templates.filters |= {"prose": _prose, "ranks": name_ranks, "spans": format_ranks}
    return templates
