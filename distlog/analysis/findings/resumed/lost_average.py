"""Finds a moving average that was not restored, or that was saved in place of the weights."""

import math

from distlog.analysis.findings.finding import Finding
from distlog.analysis.findings.resumed.lost_state import bad_resume
from distlog.analysis.training.fingerprints import BF16_ROUNDING, Figures, Tensors, compare
from distlog.analysis.training.resumes import Resume, State

_FAR = 0.1  # of a norm; an average that was updated once since the load has moved far less


def average(resume: Resume, saved: State) -> Finding | None:
    if not (key := _key_of_lost_copy(resume, saved)):
        return None
    if _copy_equals_model(resume.now):
        holds, is_lost = "the trained weights", _moves_like_an_average(resume)
    else:
        far = _far_tensors(saved.copies, resume.now.copies)
        holds, is_lost = "other values", 2 * far > len(saved.copies)
    if not is_lost:
        return None
    return bad_resume(
        resume,
        "a copy of the model, such as its moving average, was not restored from the checkpoint.",
        [f"The checkpoint has the copy's values ({key}), but the copy now holds {holds}."],
        "Load the copy's own `state_dict()`, and do not create or initialise the copy afterwards.",
    )


def doubt(resume: Resume, saved: State) -> str | None:
    """Says why the record cannot tell whether the right weights were restored."""
    trained = saved.weights | resume.after_save
    # The job that saved may have had several models, which numbers their names differently.
    under_any_name = {figures for tensor in trained.values() for figures in tensor.figures}
    if compare(trained, resume.now.weights, under_any_name, BF16_ROUNDING).changes:
        return (
            f"the checkpoint holds other weights than the job was training at step {saved.step},"
            " such as their moving average or an earlier copy"
        )
    if not resume.after_save and _copy_equals_model(saved):
        return (
            "the saved weights equal a copy of the model, so they may be a moving average that was"
            " swapped in for the save"
        )
    if _key_of_lost_copy(resume, saved) and _copy_equals_model(resume.now):
        return (
            "a saved copy of the model was overwritten with the trained weights, which is right for"
            " a target network and wrong for a moving average"
        )
    return None


def _key_of_lost_copy(resume: Resume, saved: State) -> str | None:
    """Names a key of a copy that the checkpoint has and the job no longer holds."""
    in_checkpoint = (_wholes(saved.copies) - _wholes(saved.weights)) & resume.loaded.keys()
    now = _wholes(resume.now.copies)
    lost = in_checkpoint - now
    return resume.loaded[min(lost)] if now and 2 * len(lost) > len(in_checkpoint) else None


def _copy_equals_model(state: State) -> bool:
    copies = _wholes(state.copies)
    return bool(copies) and copies <= _wholes(state.weights)


def _moves_like_an_average(resume: Resume) -> bool:
    """A target network only ever holds weights that the model has had."""
    states = [resume.now, *resume.after_load]
    had = {whole for state in states for whole in _wholes(state.weights)}
    return any(_wholes(state.copies) - had for state in resume.after_load)


def _wholes(tensors: Tensors) -> set[Figures]:
    return {whole for tensor in tensors.values() if (whole := tensor.whole) in tensor.figures}


def _far_tensors(saved: Tensors, now: Tensors) -> int:
    far = 0
    for key in saved.keys() & now.keys():
        if (before := saved[key].whole) and (after := now[key].whole):
            total, norm = map(float, before)
            far += math.dist((total, norm), tuple(map(float, after))) > _FAR * norm
    return far
