"""bad_resume: something that the job had at a save was not restored by the load."""

from collections.abc import Iterator

from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.finding import WARNING, Finding
from distlog.analysis.findings.resumed import lost_average, lost_place, lost_state
from distlog.analysis.record import Record
from distlog.analysis.timing import checkpoints
from distlog.analysis.training.metrics import losses
from distlog.analysis.training.resumes import Resume, resumes
from distlog.analysis.wording import count, listing


def find(record: Record) -> Iterator[Finding]:
    for resume in record.derived(resumes):
        if found := _faults(resume):
            yield from (
                f.of_attempt(resume.now.attempt, len(record.manifest.attempts)) for f in found
            )
            return  # each earlier restart had the same code


def _faults(resume: Resume) -> list[Finding]:
    unmatched, saved = lost_state.nothing_matched(resume), resume.saved
    if not (saved and resume.is_meant_to_go_on):
        return [unmatched] if unmatched else []
    weights = unmatched or lost_state.weights(resume, saved)
    faults = (
        weights or lost_state.buffers(resume, saved),
        lost_state.moments(resume, saved),
        None if weights else lost_average.average(resume, saved),
        lost_place.schedule(resume, saved),
        lost_place.data(resume, saved),
    )
    found = [fault for fault in faults if fault]
    if (loss := lost_place.losses(resume, saved)) and loss.has_jumped:
        # Other arguments may name other data, and a loss may be summed over the ranks.
        is_same_job = resume.has_same_command and saved.world_size == resume.now.world_size
        if found and found[0].severity == WARNING:
            found[0].evidence.insert(-1, loss.text)
        # A script may have saved a copy from an earlier step, whose loss was higher.
        elif is_same_job and 2 * resume.weights.filled >= resume.weights.compared:
            found.append(lost_place.loss_jump(resume, loss))
    return found


def _recorded_save(record: Record) -> facts.Lack | None:
    if lack := facts.attached(record, "torch.checkpoints", "torch.state.fingerprints"):
        return lack
    origins = record.derived(checkpoints.origins)
    if lack := facts.applies(record, origins, "the job loaded no checkpoint before it trained"):
        return lack
    if not (found := record.derived(resumes)):
        if any(losses(record, attempt) for attempt in origins):
            return facts.Lack("the job's state after the load was not recorded")
        return facts.Lack("the job did not train after its load", is_needless=not record.is_running)
    resume = found[0]
    if not resume.origin.run:
        if all(load.data.is_only_tensors for load in resume.loads):
            return facts.Lack("the job loaded only initial weights", is_needless=True)
        return facts.Lack(f"no run in the same directory saved {resume.origin.path}")
    if not resume.saved:
        return facts.Lack(f"{resume.origin.run} did not record the state that it saved")
    if not resume.is_meant_to_go_on:
        reason = f"the job takes only weights from {resume.origin.run}, as fine-tuning does"
        return facts.Lack(reason, is_needless=True)
    if not resume.weights.compared:
        return facts.Lack("the weights are sharded in another way now, and cannot be compared")
    doubt = lost_average.doubt(resume, resume.saved) or lost_place.doubt(resume, resume.saved)
    return facts.Lack(doubt) if doubt else None


def _compared(record: Record) -> str:
    resume = record.derived(resumes)[0]
    assert resume.saved
    tensors = (("weight", resume.weights), ("buffer", resume.buffers), ("moment", resume.moments))
    equal = [count(len(one.equal), noun) for noun, one in tensors if one.equal]
    text = f"the load restored {listing(equal)} from step {resume.saved.step}"
    others = []
    if resume.now.first_rates:
        others.append("rates")
    if lost_place.has_new_batches(resume, resume.saved):
        others.append("batches")
    if (found := lost_place.losses(resume, resume.saved)) and not found.has_jumped:
        others.append("losses")
    return f"{text}, and the first {listing(others)} did not start over" if others else text


CHECK = Check(Stage.BAD_DATA, find, {"bad_resume": Scope((_recorded_save,), _compared)})
