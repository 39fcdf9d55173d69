"""Finds a copy of the model, such as its moving average, that was saved and then not restored."""

import math

from distlog.analysis.findings.finding import Finding
from distlog.analysis.findings.resumed.lost_state import bad_resume
from distlog.analysis.training.fingerprints import Figures, Tensors
from distlog.analysis.training.resumes import Resume, State

_FAR = 0.1  # of a norm; an average that was updated once since the load has moved far less


def average(resume: Resume, saved: State) -> Finding | None:
    """A copy that the checkpoint does not hold may be meant to start afresh, as a target net is."""
    trained = _wholes(saved.weights)
    in_checkpoint = (_wholes(saved.copies) - trained) & resume.loaded.keys()
    now = _wholes(resume.now.copies)
    if not (in_checkpoint and now):
        return None
    lost = sorted(in_checkpoint - now)
    is_trained_model = now <= _wholes(resume.now.weights)
    is_far = 2 * _far_tensors(saved.copies, resume.now.copies) > len(saved.copies)
    if 2 * len(lost) <= len(in_checkpoint) or not (is_trained_model or is_far):
        return None
    holds = "the trained weights" if is_trained_model else "other values"
    return bad_resume(
        resume,
        "a copy of the model, such as its moving average, did not carry on from the checkpoint.",
        [f"The load returned its values ({resume.loaded[lost[0]]}), but it now holds {holds}."],
        "Load the copy's own `state_dict()`, and do not make or initialise the copy after that.",
    )


def _wholes(tensors: Tensors) -> set[Figures]:
    return {whole for tensor in tensors.values() if (whole := tensor.whole) in tensor.figures}


def _far_tensors(saved: Tensors, now: Tensors) -> int:
    far = 0
    for key in saved.keys() & now.keys():
        if (before := saved[key].whole) and (after := now[key].whole):
            total, norm = map(float, before)
            far += math.dist((total, norm), tuple(map(float, after))) > _FAR * norm
    return far
