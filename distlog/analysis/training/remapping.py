"""Puts ZCH's settings, and ITEP's saves and loads, into labelled lines."""

import collections

from distlog.analysis.record import Record
from distlog.analysis.wording import at_step, listing
from distlog.events.ranks import name_ranks
from distlog.events.training import ItepState, Zch

_SHOWN_SETTINGS = 4


def described(record: Record) -> list[tuple[str, str]]:
    return [*_zch_settings(record), *_itep_state(record)]


def _zch_settings(record: Record) -> list[tuple[str, str]]:
    latest = {name: one for event in record.typed(Zch) for name, one in event.data.tables.items()}
    alike = collections.defaultdict(list)
    for name, settings in latest.items():
        alike[", ".join(f"{key}={_text(value)}" for key, value in settings.items())].append(name)
    lines = [("ZCH", f"{listing(names)}: {settings}") for settings, names in alike.items()]
    if rest := [name for names in list(alike.values())[_SHOWN_SETTINGS:] for name in names]:
        return [*lines[:_SHOWN_SETTINGS], ("ZCH", f"other settings for {listing(rest)}")]
    return lines


def _text(value: object) -> object:
    """A function or an object is recorded as a dict that holds its name."""
    return next(iter(value.values()), "") if isinstance(value, dict) else value


def _itep_state(record: Record) -> list[tuple[str, str]]:
    """TorchRec reports these only for row-wise tables."""
    events = record.typed(ItepState, record.manifest.attempts[-1].number)
    told = []
    if loads := [event for event in events if event.data.loaded_keys]:
        told.append(f"loaded {at_step(loads[-1].step)}")
    if lacking := [event for event in events if event.data.missing_keys]:
        keys = dict.fromkeys(key for event in lacking for key in event.data.missing_keys)
        ranks = name_ranks({rank for event in lacking for rank in event.ranks})
        told.append(f"the state that {ranks} loaded had no {listing(keys)}")
    if saves := [event for event in events if event.data.saved_tables]:
        tables = listing(dict.fromkeys(name for event in saves for name in event.data.saved_tables))
        told.append(f"last put into a state dict {at_step(saves[-1].step)}, for {tables}")
    return [("ITEP state", "; ".join(told))] if told else []
