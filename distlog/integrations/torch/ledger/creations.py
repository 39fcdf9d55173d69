"""Enters the making of groups into the ledger.

Ranks wait for each other there on gloo, and on NCCL if the default group was given a device. NCCL
then splits the parent's communicator, which takes all of the parent's ranks, members or not.
"""

import datetime
import sys
from collections.abc import Callable
from typing import Any

from distlog.integrations.torch.ledger import book as books
from distlog.integrations.torch.ledger.book import Book
from distlog.integrations.torch.ledger.groups import Series
from distlog.recording.guard import guarded
from distlog.recording.patching import Wrapper, arguments_of, wrap
from distlog.recording.recorder import active
from distlog.store.ring import RETURNED

Finish = Callable[[Any], None]  # is given what torch's function returned


def attach(c10d: Any) -> None:
    wrap(c10d, "_new_process_group_helper", _around(_enter_new_group))
    wrap(c10d, "split_group", _around(_enter_split))


def _around(enter: Callable[[dict[str, Any]], Finish | None]) -> Wrapper:
    safely = guarded(enter)

    def wrapper(original: Any) -> Any:
        def create(*args: Any, **kwargs: Any) -> Any:
            arguments = arguments_of(original, args, kwargs)
            finish = safely(arguments) if arguments else None
            result = original(*args, **kwargs)
            if finish:
                finish(result)
            return result

        return create

    return wrapper


def _enter_new_group(arguments: dict[str, Any]) -> Finish | None:
    dist, name = sys.modules["torch.distributed"], str(arguments["group_name"])
    listed = list(arguments["global_ranks_in_group"])
    ranks = listed or list(range(arguments["group_size"]))
    is_member = not listed or dist.get_rank() in listed
    book = books.opened()
    entered = [book.groups.creation(name, ranks)] if is_member else []
    # A group that only its members make is named by a hash.
    if listed and name.isdigit() and dist.group.WORLD.bound_device_id:
        entered += _splits(book, dist.group.WORLD)
    serials = _enter(book, entered, "new_group" if listed else "init_process_group")

    def finish(result: Any) -> None:
        _leave(book, serials)
        if is_member and id(result[0]) not in book.groups.by_id:
            book.groups.add(result[0], name, ranks, _seconds(arguments.get("timeout")))

    return guarded(finish)


def _enter_split(arguments: dict[str, Any]) -> Finish | None:
    dist, book = sys.modules["torch.distributed"], books.opened()
    parent = arguments["parent_pg"] or dist.group.WORLD
    if not isinstance(parent, dist.ProcessGroup):  # torch will say so
        return None
    serials = _enter(book, _splits(book, parent), "split_group")

    def finish(group: Any) -> None:
        _leave(book, serials)
        if isinstance(group, dist.ProcessGroup) and id(group) not in book.groups.by_id:
            book.groups.find(group, _seconds(arguments["timeout"]))

    return guarded(finish)


def _splits(book: Book, parent: Any) -> list[Series]:
    return [book.groups.splits(series) for series in book.series_of(parent)[-1:]]


def _enter(book: Book, entered: list[Series], op: str) -> list[int]:
    active().steps.beat()  # the pause of a slow start is over, if there was one
    return [book.enter(series, book.sites.number(series, op, None, None)) for series in entered]


def _leave(book: Book, serials: list[int]) -> None:
    for serial in serials:
        book.core.mark(serial, RETURNED)
    active().steps.beat()


def _seconds(timeout: datetime.timedelta | None) -> float | None:
    return timeout.total_seconds() if timeout else None
