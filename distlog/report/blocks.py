"""Defines the blocks that sections are made of. The template and the scripts draw blocks."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec

from distlog.merge.lines import printable

T = TypeVar("T")
Cell = str | tuple[str, float | None]  # a number has its text, and its value to sort by
_GRID_BYTES = 300_000


class Block(msgspec.Struct, tag=str.lower, tag_field="type", omit_defaults=True):
    @property
    def type(self) -> str:
        return type(self).__name__.lower()


class Facts(Block):
    pairs: list[tuple[str, str]]
    folded: str = ""  # the label of a block that starts closed


class Note(Block):
    text: str
    warning: bool = False


class Row(msgspec.Struct, omit_defaults=True):
    cells: Sequence[Cell]
    details: Sequence["Facts | Note | Grid"] = ()
    marked: bool = False


class Grid(Block):
    """A grid is a table that can be searched, sorted and paged."""

    title: str
    columns: list[str]
    rows: list[Row]
    folded: bool = False


class ChartLine(msgspec.Struct, omit_defaults=True):
    """A series over the steps. None breaks the line, and a value that is not finite is a word."""

    name: str
    colour: str
    x: Sequence[int | None]
    y: Sequence[float | str | None]
    spans: Sequence[tuple[int, int]] = ()  # each point's first and last step, if any is a mean
    low: Sequence[float | None] = ()  # this and the next are the edges of its band
    high: Sequence[float | None] = ()
    ranks: dict[int, list[float | str | None]] = {}  # single ranks' values at the same points
    holds: bool = False  # a value lasts until the next
    dashed: bool = False
    symbol: str = ""  # Plotly's name of a marker, for points that are not joined


class Mark(NamedTuple):
    step: int
    text: str
    colour: str


class View(msgspec.Struct, omit_defaults=True):
    """A view is one Plotly figure. Its colours are names of the style sheet's variables.

    It has either Plotly's own `data`, or `lines`, which the reader can zoom, smooth and read off.
    """

    name: str
    data: list[dict[str, Any]]
    layout: dict[str, Any]
    caption: str = ""  # in place of the chart's
    lines: list[ChartLine] = []
    marks: list[Mark] = []
    shown_ranks: list[int] = []  # until the reader asks for others


class Chart(Block):
    title: str
    caption: str
    views: list[View]
    menu: bool = False  # the views are named by the run, so they may be many and long
    smooths: bool = False


class Section(msgspec.Struct):
    id: str
    title: str
    lead: str = ""
    blocks: list[Block] = []
    left_out: list[str] = []

    def add_grid(
        self,
        title: str,
        columns: list[str],
        rows: Iterable[Row],
        *,
        command: str,
        folded: bool = False,
        room: int = _GRID_BYTES,
    ) -> None:
        """Adds the first rows that fit in `room` bytes, and says which command has the rest."""
        given = list(rows)
        if kept := fit(given, room):
            self.blocks.append(grid(title, columns, kept, folded))
        if len(kept) < len(given):
            self.left_out.append(
                f"{title}: {len(kept):,} of {len(given):,} rows are here. `{command}` has them all."
            )


def grid(title: str, columns: list[str], rows: list[Row], folded: bool = False) -> Grid:
    """Leaves out the columns that hold nothing."""
    used = [any(_text(row.cells[i]) not in ("", "-") for row in rows) for i in range(len(columns))]
    for row in rows:
        cells = (cell for cell, keep in zip(row.cells, used, strict=True) if keep)
        row.cells = [printable(cell) if isinstance(cell, str) else cell for cell in cells]
    return Grid(title, [c for c, keep in zip(columns, used, strict=True) if keep], rows, folded)


def _text(cell: Cell) -> str:
    return cell if isinstance(cell, str) else cell[0]


def facts(pairs: Iterable[tuple[str, str]], folded: str = "") -> Facts:
    return Facts([(name, printable(cut(text))) for name, text in pairs if text], folded)


def figure(value: float | None, show: Callable[[Any], str] = "{:,}".format) -> Cell:
    return "-" if value is None else show(value), value


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def cut(text: str, most: int = 4000) -> str:
    """Keeps both ends: a traceback's last line is its best."""
    if len(text) <= most:
        return text
    return f"{text[: most // 2]} [{len(text) - most:,} characters left out] {text[-most // 2 :]}"


def to_json(data: Any) -> bytes:
    """Encodes the data with `<` escaped, so that nothing in it can end its script element."""
    return msgspec.json.encode(data).replace(b"<", b"\\u003c")


def fit(items: Iterable[T], room: int) -> list[T]:
    """Returns the first items, as many as fit in `room` bytes of the page."""
    kept = []
    for item in items:
        if (room := room - len(to_json(item)) - 1) < 0:
            break
        kept.append(item)
    return kept
