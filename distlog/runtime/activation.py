"""Turns distlog on in this process."""

import importlib
import os
from typing import Any

import wrapt

from distlog import settings as settings_module
from distlog.launchers import setting_checks
from distlog.recording import dynamo, integration, place, recorder, torch_versions
from distlog.recording.guard import guarded
from distlog.recording.notices import say_once
from distlog.runtime import identity, lifecycle
from distlog.settings import Settings

_CHANGEABLE = {"level", "watch", "watch_every", "watch_keep"}  # once the run is open
_overrides: dict[str, Any] = {}


def activate_at_start() -> None:
    switch = os.environ["DISTLOG"]
    if settings_module.unquoted(switch).lower() not in settings_module.ON:
        say_once("switch", f"DISTLOG={switch!r} is neither 1 nor 0, so distlog stays off.")
        os.environ["DISTLOG"] = "0"  # one warning, not one for each child
        return
    parent = place.inherited()
    activate(parent.settings if parent else settings_module.read()[0])
    if identity.rank_given_by(parent) is not None:
        recorder.active().open()


def activate(settings: Settings) -> None:
    if recorder.current:
        recorder.current.settings = settings
        recorder.current.steps.every = settings.watch_every
        return
    recorder.current = recorder.Recorder(settings, identity.locate, identity.belongs_to_job)
    recorder.current.on_open.append(_report_settings)
    # Now, since an import that a signal handler starts again half-way fails.
    importlib.import_module("distlog.recording.calls")
    # The lifecycle comes first: exit handlers run in reverse, and its one has to be the last.
    lifecycle.install()
    identity.install()
    integration.install(integration.all_integrations())
    wrapt.register_post_import_hook(_keep_dynamo_out, "torch")
    wrapt.register_post_import_hook(dynamo.attach, "torch._dynamo")


@guarded
def _keep_dynamo_out(torch: Any) -> None:
    """A log call at a graph break would have Dynamo compile the recorder, function by function."""
    torch_versions.never_compile(init)  # all guarded functions share this one's code


def _report_settings() -> None:
    """The first process of a job speaks for all of them."""
    where = recorder.active().place
    if where and where.speaks_for_job:
        for problem in setting_checks.read(_overrides)[1]:
            say_once(problem, problem)


@guarded
def init(**settings: Any) -> None:
    """Turns distlog on. The arguments are the DISTLOG_* settings in lower case, and outrank them.

    It is safe to call twice. Once a run is open, only `level` and `watch*` can change.
    """
    _overrides.update(settings)
    chosen, problems = setting_checks.read(_overrides)
    where = recorder.current.place if recorder.current else place.inherited()
    if where and not _overrides:
        chosen = where.settings
    os.environ["DISTLOG"] = "1"  # for child processes
    activate(chosen)
    recorder.active().open()
    for key in sorted(settings.keys() - _CHANGEABLE):
        if where and getattr(chosen, key, None) != getattr(where.settings, key, None):
            problems.append(
                f"init({key}=...) is ignored: this job already records to {where.home}."
            )
    opened = recorder.active().place
    if settings and opened and not opened.rank:
        for problem in problems:
            say_once(problem, problem)
