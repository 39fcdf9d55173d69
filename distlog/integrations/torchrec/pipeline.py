"""Records train pipelines as they are built, and counts their `progress()` calls as steps."""

import itertools
import sys
from typing import Any

from distlog.events.collectives import DataEnd, FrequentDataEnd
from distlog.events.timing import COMPUTE, DATA, EVALUATION
from distlog.events.training import Pipeline
from distlog.integrations.torchrec import describe, feeding, phases, pipelining
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import Nesting, arguments_of, subscribe, wrap_family
from distlog.recording.recorder import active
from distlog.recording.steps import BY_EVALUATION, BY_PIPELINE
from distlog.store.progress import BETWEEN, RUNNING

_building = Nesting()
# The live console reads only the essential lane, which very short passes must not fill.
_ESSENTIAL_ENDS = 600
_ends = itertools.count()


def _attach(module: Any) -> None:
    base = module.TrainPipeline
    wrap_family(base, "__init__", _wrap_init)
    wrap_family(base, "progress", _wrap_progress)
    subscribe(base, "_next_batch", after=_note_fetch, part=DATA, wrap_with=wrap_family)


def _note_fetch(batch: object, pipeline: Any, *args: Any, **kwargs: Any) -> None:
    if batch is None:
        active().observe(DataEnd() if next(_ends) < _ESSENTIAL_ENDS else FrequentDataEnd())
    elif feed := feeding.feed_of(pipeline):
        feed.note_fetch(_iterator_in(args, kwargs), batch)


def _iterator_in(args: Any, kwargs: Any) -> Any:
    return args[0] if args else kwargs.get("dataloader_iter")


def _wrap_init(original: Any) -> Any:
    def init(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _building as outermost:
            if outermost:
                _record(type(self), arguments_of(original, (self, *args), kwargs))
            return original(self, *args, **kwargs)

    return init


@guarded
def _record(cls: type, arguments: dict[str, Any]) -> None:
    given = {name: describe.value(item) for name, item in list(arguments.items())[1:]}
    bases = [base.__name__ for base in cls.__mro__[1:] if hasattr(base, "progress")]
    active().emit(Pipeline(name=cls.__name__, module=cls.__module__, bases=bases, arguments=given))


def _wrap_progress(original: Any) -> Any:
    is_grad_enabled = sys.modules["torch"].is_grad_enabled

    def progress(self: Any, *args: Any, **kwargs: Any) -> Any:
        recorder = active()
        steps, core, timeline = recorder.steps, recorder.core, recorder.timeline
        if steps.pipeline is not None:  # a subclass calls its base, or one feeds another
            return original(self, *args, **kwargs)
        training = getattr(self.__dict__.get("_model"), "training", True) and is_grad_enabled()
        counted = steps.begin(BY_PIPELINE if training else BY_EVALUATION, RUNNING)
        if feed := feeding.feed_of(self):
            feed.before_call(self, training)
        steps.pipeline = self
        outer = core.enter(COMPUTE if training else EVALUATION)
        try:
            if steps.sampled and (counted or training):
                with phases.timed(self):
                    output = original(self, *args, **kwargs)
                pipelining.record_once(self)
            else:
                output = original(self, *args, **kwargs)
        except StopIteration:
            if counted:
                steps.cancel()
            if feed:
                feed.after_stop(self, _iterator_in(args, kwargs))
            raise
        finally:
            steps.pipeline = None
            core.leave(outer)
        if feed:
            feed.after_call()
        if training:
            timeline.samples += timeline.batch_size
        else:
            timeline.note_evaluation()
        if counted:
            steps.enter(BETWEEN)
        else:
            steps.beat()
        return output

    return progress


INTEGRATION = Integration(
    "torchrec.pipeline", {"torchrec.distributed.train_pipeline.train_pipelines": _attach}
)
