"""Under Ray Train each `fit()` is a run, which passes through three kinds of process.

The driver names the run and gives the verdict. The controller starts each attempt and stops its
workers. A worker trains in a thread, catches what that raises, and lives on until it is killed.
"""

import atexit
import re
import sys
import threading
from typing import Any

from msgspec.structs import replace

from distlog.events.codec import Payload
from distlog.events.job import Abilities, End, Exit, Stopped
from distlog.integrations.process import exceptions
from distlog.launchers import naming, rank_end, reports, setting_checks
from distlog.launchers.launcher import Launcher
from distlog.recording import place, threads
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.notices import say_once
from distlog.recording.patching import after, arguments_of, before, wrap
from distlog.recording.place import Place
from distlog.recording.recorder import active, claim_staging, open_spool
from distlog.shutdown import without_node
from distlog.store import layout

LAUNCHER = Launcher(
    "Ray Train", Abilities(names_the_run=True, restarts_ranks=True, outlives_ranks=True)
)
_EXECUTION = "ray.train.v2._internal.execution"
_DEFAULT_NAME = re.compile(r"ray_train_run-[\d_-]+")


def _place_of_fit() -> Place | None:
    found = place.inherited()
    is_ours = found and (found.launcher, found.role) == (LAUNCHER.name, place.LAUNCHER)
    return found if is_ours else None


def _attach_variables(module: Any) -> None:
    """Has Ray pass our variables from the driver to the controller, and on to every worker."""
    module.ENV_VARS_TO_PROPAGATE.update(("DISTLOG", place.VARIABLE))


# The driver


def _attach_driver(module: Any) -> None:
    wrap(module.DataParallelTrainer, "fit", _wrap_fit)


def _wrap_fit(original: Any) -> Any:
    def fit(*args: Any, **kwargs: Any) -> Any:
        run = guarded(_Fit)(*args[:1])
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            if run:
                run.fail(error)
            raise
        if run:
            run.finish()
        return result

    return fit


class _Fit:
    failed: "_Fit | None" = None  # whose verdict waits, to stand below the driver's traceback

    def __init__(self, trainer: Any) -> None:
        if _Fit.failed:
            _Fit.failed.finish()
        for problem in setting_checks.read()[1]:
            say_once(problem, problem)
        settings, name = active().settings, str(trainer.run_config.name or "")
        if not settings.name and not _DEFAULT_NAME.fullmatch(name):
            settings = replace(settings, name=name)
        identity, attempt = naming.of_job(settings, ["python", *sys.argv])
        workers = trainer.scaling_config.num_workers
        self._place = Place(
            settings=settings,
            identity=identity,
            folder=layout.new_folder(),
            launcher=LAUNCHER.name,
            abilities=LAUNCHER.abilities,
            role=place.LAUNCHER,
            attempt=attempt,
            world_size=workers if isinstance(workers, int) else 1,  # or a range, if it is elastic
            has_watcher=True,
        ).staged()
        self._staging_lock = claim_staging(self._place)
        reports.create_run(self._place)
        self._spool = open_spool(self._place)
        self._spool.emit(reports.start_event(self._place))
        without_node.start(self._place)
        self._place.publish()

    def _withdraw(self) -> None:
        place.withdraw()
        if driver_place := active().place:
            driver_place.publish()

    @guarded
    def fail(self, error: BaseException) -> None:
        self._withdraw()
        if isinstance(error, Exception):  # this counts only where no worker came up
            self._spool.emit(reports.launch_failure(error, 1, self._place.world_size))
        exceptions.pass_over(error)
        _Fit.failed = self
        atexit.register(self.finish)

    @guarded
    def finish(self) -> None:
        _Fit.failed = None
        atexit.unregister(self.finish)
        self._withdraw()
        self._spool.emit(End())
        self._spool.close()
        without_node.finish(self._place)
        if self._staging_lock:
            self._staging_lock.close()


# The controller

_has_started_workers = False


def _attach_controller(module: Any) -> None:
    wrap(module.WorkerGroup, "_create_workers", _wrap_create)
    wrap(module.WorkerGroup, "shutdown", before(_before_shutdown))
    wrap(module.WorkerGroup, "abort", before(_before_abort))


def _wrap_create(original: Any) -> Any:
    def create_workers(*args: Any, **kwargs: Any) -> Any:
        _begin_attempt(arguments_of(original, args, kwargs))
        return original(*args, **kwargs)

    return create_workers


@guarded
def _begin_attempt(arguments: dict[str, Any]) -> None:
    global _has_started_workers
    replaces_some = arguments.get("world_size") is not None
    if (fit := _place_of_fit()) and not replaces_some:
        attempt = fit.attempt + 1 if _has_started_workers else fit.attempt
        replace(fit, attempt=attempt, world_size=arguments["num_workers"]).publish()
        _has_started_workers = True


def _before_shutdown(group: Any, *args: Any, **kwargs: Any) -> None:
    """What the workers that are still running raise from now on is Ray's doing."""
    status = group.get_latest_poll_status() if group.has_started() else None
    if not status:
        return
    workers = status.worker_statuses.items()
    running = [rank for rank, worker in workers if worker.running and not worker.error]
    _record([Exit(rank=rank, stopped_by_launcher=True) for rank in running])


def _before_abort(*args: Any, **kwargs: Any) -> None:
    _record([Stopped(signal="SIGINT", first_rank=0)])


def _record(events: list[Payload]) -> None:
    """The controller runs on the driver's node, so it can write to the driver's folder."""
    if events and (fit := _place_of_fit()):
        spool = open_spool(fit)
        for event in events:
            spool.emit(event)
        spool.close()


# A worker

_runner: Any = None  # of the training thread; probes have theirs too


def _attach_context(module: Any) -> None:
    wrap(module.TrainContext, "__init__", after(_become_rank))


def _attach_thread(module: Any) -> None:
    wrap(module.ThreadRunner, "run", after(_note_thread))
    wrap(module, "construct_user_exception_with_traceback", before(_record_error))
    wrap(module.ThreadRunner, "_monitor_target", after(_finish))


def _become_rank(result: object, context: Any, *args: Any, **kwargs: Any) -> None:
    global _runner
    if fit := _place_of_fit():
        _runner = context.execution_context.training_thread_runner
        active().move(fit.of_rank(context.distributed_context.world_rank))


def _note_thread(result: object, runner: Any, *args: Any, **kwargs: Any) -> None:
    if runner is _runner:
        threads.train_in(runner._thread)


def _record_error(error: BaseException, *args: Any, **kwargs: Any) -> None:
    """The controller may kill this process as soon as it hears of the error."""
    if _runner and threading.current_thread() is _runner._thread:
        exceptions.record(error, "uncaught")
        rank_end.flush()


def _finish(result: object, runner: Any, *args: Any, **kwargs: Any) -> None:
    if runner is _runner and rank_end.finish():
        rank_end.close()


INTEGRATION = Integration(
    "launchers.ray",
    {
        "ray.train.v2._internal.constants": _attach_variables,
        "ray.train.v2.api.data_parallel_trainer": _attach_driver,
        f"{_EXECUTION}.worker_group.worker_group": _attach_controller,
        f"{_EXECUTION}.context": _attach_context,
        f"{_EXECUTION}.worker_group.thread_runner": _attach_thread,
    },
)
