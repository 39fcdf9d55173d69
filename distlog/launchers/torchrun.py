"""Hooks into torchrun's agent, which outlives the workers and sees their exit codes.

All the names wrapped here are private. Without them, ranks still record and meet as under srun.
"""

import atexit
import functools
import os
import shutil
import socket
import sys
from typing import Any

import msgspec
from msgspec.structs import replace

from distlog.events.codec import Payload
from distlog.events.job import Abilities, Integrations, Node, Stopped
from distlog.interruptions import ignoring
from distlog.launchers import aborts, naming, reports, setting_checks
from distlog.launchers.agent_store import AgentStore
from distlog.launchers.launcher import Launcher, number_from
from distlog.launchers.meeting import Meeting
from distlog.node.handle import Assignment, NodeHandle
from distlog.recording import guard, place
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.notices import say, say_once
from distlog.recording.patching import before, wrap
from distlog.recording.place import Place
from distlog.recording.recorder import (
    claim_staging,
    dropped_by_ranks,
    new_scratch,
    open_spool,
)
from distlog.shutdown.deadline import Deadline
from distlog.shutdown.ending import JobEnd
from distlog.store import layout
from distlog.store.descriptors import Descriptor
from distlog.store.layout import Identity
from distlog.store.spool import Spool


class _Agents(msgspec.Struct):
    """Counts this process's runs, since a script may start one agent after another."""

    job: "_Job | None" = None  # of the agent that is running
    runs_opened: int = 0


agents = _Agents()


def _find_rank() -> int | None:
    """Under --run-path a worker has these variables only some time after it has started."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    return number_from("RANK") or 0


LAUNCHER = Launcher(
    "torchrun",
    Abilities(
        sees_exit_codes=True, names_the_run=True, runs_node_process=True, restarts_ranks=True
    ),
    _find_rank,
)


def _attach(module: Any) -> None:
    from torch.distributed.elastic.multiprocessing.api import PContext

    agent = module.LocalElasticAgent
    for name in ("run", "_start_workers", "_monitor_workers"):
        getattr(agent, name)  # all or nothing
    wrap(PContext, "close", _wrap_close)
    wrap(agent, "run", _wrap_run)
    wrap(agent, "_start_workers", _wrap_start)
    wrap(agent, "_monitor_workers", before(_tick))


def _wrap_run(original: Any) -> Any:
    def run(*args: Any, **kwargs: Any) -> Any:
        agents.job, result = guarded(_Job)(), None
        try:
            result = original(*args, **kwargs)
            return result
        finally:
            job, agents.job = agents.job, None
            if job:
                job.finish(result)

    return run


def _wrap_start(original: Any) -> Any:
    def start_workers(self: Any, *args: Any, **kwargs: Any) -> Any:
        if agents.job:
            agents.job.prepare(self)
        try:
            pids = original(self, *args, **kwargs)
        except Exception as error:
            if agents.job:
                agents.job.could_not_start(self, error)
            raise
        if agents.job:
            agents.job.started(self, pids)
        return pids

    return start_workers


def _tick(*args: Any, **kwargs: Any) -> None:
    if agents.job:
        agents.job.tick()


def _wrap_close(original: Any) -> Any:
    def close(self: Any, *args: Any, **kwargs: Any) -> Any:
        alive = agents.job.before_close(self, sys.exc_info()[1]) if agents.job else None
        try:
            return original(self, *args, **kwargs)
        finally:
            if agents.job and alive is not None:
                agents.job.record_exits(self, alive)

    return close


def _exit_codes(context: Any) -> dict[int, int | None]:
    if hasattr(context, "subprocess_handlers"):
        return {
            local: handler.proc.poll() for local, handler in context.subprocess_handlers.items()
        }
    return dict(enumerate(process.exitcode for process in context._pc.processes))


class _Job:
    """Takes one agent's part in a run, over all its attempts."""

    _spool: Spool

    def __init__(self) -> None:
        self._settings, problems = setting_checks.read()
        for problem in problems:
            say_once(problem, problem)
        self._place: Place | None = None
        self._node = NodeHandle()
        self._meeting = Meeting(self._node)
        self._ending = JobEnd()
        self._staging_lock: Descriptor | None = None
        self._opening: list[Payload] = []
        self._running: dict[int, int] = {}  # global ranks by local rank, until they have exited

    @guarded
    def prepare(self, agent: Any) -> None:
        group = agent._worker_group
        earlier, spec = self._place, group.spec
        store = AgentStore(group)
        script = spec.entrypoint if isinstance(spec.entrypoint, str) else None
        command = [script or spec.get_entrypoint_name(), *map(str, spec.args)]
        if command[0] == "run_script_path":
            command = command[1:]
        if earlier:
            base, previous = earlier, earlier.attempt
        else:
            identity, first = store.run(*naming.of_job(self._settings, command))
            base, previous = self._first_place(identity), first - 1
        self._place = here = replace(
            base,
            attempt=store.attempt(previous),
            world_size=group.workers[0].world_size,
            redirected=_redirect(agent._logs_specs, self._settings.console == "merged"),
        )
        here.publish()
        aborts.begin_attempt()
        reports.create_run(here)
        if earlier:
            self._spool.close()
        self._spool = open_spool(here)
        guard.sink = self._spool.emit
        self._meeting.join(store, group.group_rank, group.master_addr, self._settings.port)

    def _first_place(self, identity: Identity) -> Place:
        agents.runs_opened += 1
        here = Place(
            settings=self._settings,
            identity=identity,
            folder=layout.new_folder(),
            launcher=LAUNCHER.name,
            abilities=LAUNCHER.abilities,
            role=place.LAUNCHER,
            scratch=new_scratch(),
        ).staged()
        self._staging_lock = claim_staging(here)
        self._ending.start_copier(here)
        return here

    @guarded
    def started(self, agent: Any, pids: dict[int, int]) -> None:
        if not self._place:
            return
        context, group = agent._pcontext, agent._worker_group
        self._running = ranks = {worker.local_rank: worker.global_rank for worker in group.workers}
        node, nodes = group.group_rank, group.group_world_size
        self._opening = [
            reports.start_event(self._place),
            Integrations(attached=[INTEGRATION.name]),
            Node(node=node, nodes=nodes, host=socket.gethostname(), ranks=list(ranks.values())),
        ]
        for event in self._opening:
            self._spool.emit(event)
        outputs = {
            rank: (context.stdouts[local], context.stderrs[local]) for local, rank in ranks.items()
        }
        by_rank = {ranks[local]: pid for local, pid in pids.items()}
        self._meeting.begin(
            Assignment(place=self._place, node=node, nodes=nodes, pids=by_rank, outputs=outputs)
        )

    @guarded
    def could_not_start(self, agent: Any, error: Exception) -> None:
        """Records that no worker came up, as when the program of --no-python is missing."""
        if self._place:
            group = agent._worker_group
            failure = reports.launch_failure(error, group.group_world_size, len(group.workers))
            for event in (reports.start_event(self._place), failure):
                self._spool.emit(event)
            # Node 0's part, since this node has nothing to ship and its own verdict to give.
            self._node.send(Assignment(place=self._place, node=0, pids={}, outputs={}))

    @guarded
    def tick(self) -> None:
        self._meeting.look()
        self._node.keep_alive()
        self._ending.keep_alive()

    @guarded
    def before_close(self, context: Any, error: BaseException | None) -> set[int] | None:
        if not self._running:
            return None
        with ignoring(OSError):
            if self._spool.reopen_if_deleted():
                for event in self._opening:
                    self._spool.emit(event)
        if signal := getattr(error, "sigval", None):
            self._spool.emit(Stopped(signal=signal.name, first_rank=min(self._running.values())))
        alive = {local for local, code in _exit_codes(context).items() if code is None}
        # The dead first: stopping the others can take 30 s, and the agent may not get them.
        self._record_exits(context, self._running.keys() - alive, stopped=False)
        return alive

    @guarded
    def record_exits(self, context: Any, alive: set[int]) -> None:
        self._record_exits(context, alive, stopped=True)

    def _record_exits(self, context: Any, local_ranks: set[int], stopped: bool) -> None:
        assert self._place
        codes = _exit_codes(context)
        for local in sorted(local_ranks & self._running.keys()):
            rank = self._running.pop(local)
            self._spool.emit(reports.exit_event(self._place, rank, codes[local], stopped))

    @guarded
    def finish(self, result: Any) -> None:
        """`result` is None where the agent raised."""
        place.withdraw()
        if not self._place:
            return
        failed = not result or result.is_failed()
        if not failed:  # after a failure, torchrun's store may be frozen
            guarded(self._meeting.look_last)()
        deadline = Deadline.from_now(self._settings.exit_seconds)
        verdict = self._node.begin_to_finish(failed, deadline)
        if not failed:
            say(verdict)
            say(self._last_words(deadline))
        elif verdict:  # torchrun's own report and then the verdict need not wait for the merge
            atexit.register(lambda: say(guarded(self._last_words)(deadline) or ""))
            atexit.register(say, verdict)
        else:
            atexit.register(say, self._last_words(deadline))  # below torchrun's own report

    def _last_words(self, deadline: Deadline) -> str:
        assert self._place
        conclude = functools.partial(self._node.finish, deadline)
        lines = self._ending.finish(self._place, False, deadline, conclude).splitlines()
        if self._staging_lock:
            self._staging_lock.close()
        if self._place.scratch:
            if dropped := dropped_by_ranks(self._place.scratch):
                lines.insert(0, f"this node's ranks dropped {dropped:,} events.")
            shutil.rmtree(self._place.scratch, ignore_errors=True)
        return "\n".join(lines)


def _redirect(logs: Any, merged: bool) -> bool:
    """Returns whether the workers' output goes to files, which a merged console turns on."""
    from torch.distributed.elastic.multiprocessing.api import Std

    if merged:
        logs._redirects, logs._tee = Std.ALL, Std.NONE
    return bool(logs._redirects or logs._tee)


INTEGRATION = Integration(
    "launchers.torchrun", {"torch.distributed.elastic.agent.server.local_elastic_agent": _attach}
)
