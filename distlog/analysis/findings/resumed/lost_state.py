"""Finds the weights, buffers and optimizer's state that a resume did not bring back."""

from collections.abc import Iterable

from distlog.analysis.findings.finding import WARNING, Finding
from distlog.analysis.training.fingerprints import TensorChange
from distlog.analysis.training.resumes import Resume, State, weight_of
from distlog.analysis.wording import count, listing
from distlog.events.ranks import name_ranks
from distlog.events.resuming import UnmatchedKeys

_STRICTLY = (
    "Load with `strict=True`, or check what `load_state_dict` returns. DDP and `torch.compile` each"
    " put a prefix before the keys."
)


def bad_resume(resume: Resume, summary: str, evidence: list[str], advice: str) -> Finding:
    return Finding(
        code="bad_resume",
        severity=WARNING,
        step=resume.now.step,
        summary=summary,
        evidence=[*evidence, f"The job loaded {resume.origin.text}."],
        advice=advice,
    )


def _on_ranks(finding: Finding, ranks: Iterable[int]) -> Finding:
    if at_fault := sorted(set(ranks)):
        finding.ranks = at_fault
        finding.evidence.insert(0, f"The fault was seen only on {name_ranks(at_fault)}.")
    return finding


def nothing_matched(resume: Resume) -> Finding | None:
    """Finds a load in which no key matched. This needs no earlier run, and covers fine-tuning."""
    unmatched = [keys for keys in _unmatched(resume) if keys.unexpected == keys.given]
    weights, loaded = resume.now.weights.values(), resume.loaded
    # A norm's gain may have stayed at 1, and a script may try again with other keys.
    matrices = [tensor for tensor in weights if len(tensor.shape) > 1 and tensor.whole]
    is_used = any(tensor.figures & loaded.keys() for tensor in matrices)
    if not (unmatched and matrices and resume.knows_all_loaded) or is_used:
        return None
    summary = (
        f"none of the checkpoint's {count(unmatched[0].given, 'key')} matched the model, so it"
        " trains from the weights that it had before the load."
    )
    return bad_resume(resume, summary, [_example(unmatched[0])], _STRICTLY)


def _unmatched(resume: Resume) -> list[UnmatchedKeys]:
    return [event.data for event in resume.now.record.typed(UnmatchedKeys, resume.now.attempt)]


def _example(keys: UnmatchedKeys) -> str:
    return f"The checkpoint has {keys.first_unexpected}, and the model has {keys.first_missing}."


def weights(resume: Resume, saved: State) -> Finding | None:
    # A schedule-free optimizer turns the weights into others between a load and the next step.
    is_turned = any("ScheduleFree" in name for name in saved.of_first_rank.optimizers)
    if not (changes := resume.weights.changes) or is_turned:
        return None
    summary = (
        f"the load did not restore {len(changes):,} of"
        f" {count(resume.weights.compared, 'compared weight')}: {_names(changes)}."
    )
    if unmatched := _unmatched(resume):
        evidence = [
            f"{count(unmatched[0].unexpected, 'key')} matched nothing.",
            _example(unmatched[0]),
        ]
        advice = _STRICTLY
    elif key := _key_in_checkpoint(resume, changes[0]):
        evidence = [f"The load returned the saved values of {changes[0].name}, as {key}."]
        advice = "Pass the loaded values to `load_state_dict`, and initialise nothing afterwards."
    else:
        evidence = ["The weights match neither the saved values nor any loaded ones."]
        advice = (
            "Check that these weights are saved, and that every rank loads its own part of them."
        )
    return _on_ranks(bad_resume(resume, summary, evidence, advice), _ranks(changes))


def _key_in_checkpoint(resume: Resume, change: TensorChange) -> str | None:
    return next((resume.loaded[one] for one in change.saved.figures if one in resume.loaded), None)


def buffers(resume: Resume, saved: State) -> Finding | None:
    """A forward pass before the first step may rightly have changed a buffer that was loaded."""
    changes = [
        change
        for change in resume.buffers.changes
        if change.is_zero or (resume.knows_all_loaded and not _key_in_checkpoint(resume, change))
    ]
    changes += _emptied_buffers(resume, saved)
    if not changes:
        return None
    summary = f"the load did not restore {count(len(changes), 'buffer')}: {_names(changes)}."
    evidence = [
        "Buffers hold running statistics, and the rows that ITEP and ZCH have given to ids."
    ]
    advice = "Save and load the model's whole `state_dict()`, not only its parameters."
    return _on_ranks(bad_resume(resume, summary, evidence, advice), _ranks(changes))


def _emptied_buffers(resume: Resume, saved: State) -> list[TensorChange]:
    """Shards of another size cannot be compared, but may be all zero and missing from the load."""
    if not resume.knows_all_loaded:
        return []
    loaded = {_own_name(one.name) for load in resume.loads for one in load.data.tensors}
    filled = {name: tensor for (name, _), tensor in saved.buffers.items() if tensor.figures}
    return [
        TensorChange(name, [], True, filled[name])
        for (name, shape), tensor in resume.now.buffers.items()
        if name in filled
        and (name, shape) not in saved.buffers
        and not (tensor.figures or tensor.parts)
        and _own_name(name) not in loaded
    ]


def _own_name(path: str) -> str:
    return path.rpartition(".")[2]


def moments(resume: Resume, saved: State) -> Finding | None:
    optimizers = resume.now.of_first_rank.optimizers
    if optimizers != saved.of_first_rank.optimizers:  # another kind, on purpose
        return None
    had_moments, has_moments = saved.with_moments, resume.now.with_moments
    afresh = [
        (name, event.ranks if name in has_moments else [])
        for event in resume.now.events
        for name in event.data.without_moments
        if name in had_moments
    ]
    changes = resume.moments.changes
    afresh += [(weight_of(change.name), change.ranks) for change in changes if change.is_zero]
    if afresh:
        names = list(dict.fromkeys(name for name, _ in afresh))
        summary = "the optimizer's state starts afresh: it was not restored from the checkpoint."
        evidence = [f"{listing(names)} had moments at the save, and none after the load."]
        advice = (
            "Save and load each optimizer's `state_dict()`, and TorchRec's `fused_optimizer` too."
            " A distributed checkpoint fills only what exists, and a new optimizer has no moments:"
            " use `get_state_dict` and `set_state_dict`."
        )
        ranks = [rank for _, of_weight in afresh for rank in of_weight]
        return _on_ranks(bad_resume(resume, summary, evidence, advice), ranks)
    # A script may save a copy from an earlier step, and then its weights are of that step too.
    if changes and resume.weights.filled == len(resume.weights.equal) > 0:
        summary = "the optimizer's state is not the one that was saved."
        evidence = [f"The values differ in {_names(changes)}."]
        advice = (
            "Give the optimizer its weights in the same order as before, and let every rank load"
            " its own part of the state."
        )
        return _on_ranks(bad_resume(resume, summary, evidence, advice), _ranks(changes))
    return None


def _names(changes: list[TensorChange]) -> str:
    return listing(dict.fromkeys(change.name for change in changes))


def _ranks(changes: list[TensorChange]) -> list[int]:
    return [rank for change in changes for rank in change.ranks]
