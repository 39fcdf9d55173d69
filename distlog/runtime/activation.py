"""Turns distlog on in this process."""

import os
from typing import Any

from distlog import settings as settings_module
from distlog.integrations import (
    collectives,
    console,
    failures,
    loguru_sink,
    readback,
    root_model,
    stdlib_logging,
    watchdog,
)
from distlog.integrations.torchrec import (
    inputs,
    itep,
    pipeline,
    pipelining,
    planner,
    regroup,
    sharding,
    zch,
)
from distlog.recording import place, recorder
from distlog.recording.guard import guarded
from distlog.recording.notices import say_once
from distlog.recording.patching import never_compile, when_imported
from distlog.runtime import identity, lifecycle, spawn
from distlog.settings import Settings

# The lifecycle comes first: exit handlers run in reverse, and its one has to be the last.
_PARTS = (
    lifecycle,
    identity,
    spawn,
    stdlib_logging,
    loguru_sink,
    console,
    collectives,
    failures,
    watchdog,
    readback,
    root_model,
    inputs,
    pipelining,
    planner,
    sharding,
    pipeline,
    itep,
    zch,
    regroup,
)
_CHANGEABLE = {"level", "watch", "watch_every", "watch_keep"}  # once the run is open
_overrides: dict[str, Any] = {}


def activate_at_start() -> None:
    if (switch := os.environ["DISTLOG"]).strip().lower() not in settings_module.ON:
        say_once("switch", f"DISTLOG={switch!r} is neither 1 nor 0, so distlog stays off.")
        os.environ["DISTLOG"] = "0"  # one warning, not one for each child
        return
    parent = place.inherited()
    activate(parent.settings if parent else settings_module.read()[0])
    if parent and parent.role == place.LAUNCHER and identity.is_started_by_torchrun():
        recorder.active().open()


def activate(settings: Settings) -> None:
    if recorder.current:
        recorder.current.settings = settings
        recorder.current.steps.every = settings.watch_every
        return
    recorder.current = recorder.Recorder(settings, identity.locate, identity.belongs_to_job)
    recorder.current.on_open.append(_report_settings)
    for part in _PARTS:
        guarded(part.install)()
    when_imported("torch", _keep_dynamo_out)
    when_imported("torch.distributed.elastic.agent.server.local_elastic_agent", _attach_agent)


def _keep_dynamo_out(torch: Any) -> None:
    """A log call at a graph break would have Dynamo compile the recorder, function by function."""
    never_compile(init)  # all guarded functions share this one's code


def _attach_agent(module: Any) -> None:
    from distlog.runtime import agent

    agent.attach(module)


def _report_settings() -> None:
    """The first process of a job speaks for all of them."""
    where = recorder.active().place
    if where and lifecycle.speaks_for_job(where):
        for problem in settings_module.read(_overrides)[1]:
            say_once(problem, problem)


@guarded
def init(**settings: Any) -> None:
    """Turns distlog on. The arguments are the DISTLOG_* settings in lower case, and outrank them.

    It is safe to call twice. Once a run is open, only `level` and `watch*` can change.
    """
    _overrides.update(settings)
    chosen, problems = settings_module.read(_overrides)
    where = recorder.current.place if recorder.current else place.inherited()
    if where and not _overrides:
        chosen = where.settings
    os.environ["DISTLOG"] = "1"  # for child processes
    activate(chosen)
    recorder.active().open()
    for key in sorted(settings.keys() - _CHANGEABLE):
        if where and getattr(chosen, key, None) != getattr(where.settings, key, None):
            problems.append(f"init({key}=...) is ignored: this job already records to {where.run}.")
    opened = recorder.active().place
    for problem in problems if settings and opened and not opened.rank else ():
        say_once(problem, problem)
