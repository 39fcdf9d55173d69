"""out_of_memory: a GPU ran out of memory. The finding says what held it, and what to try."""

from collections.abc import Iterator

from distlog.analysis.failures import endings, gpu_memory
from distlog.analysis.failures.gpu_memory import ErrorSizes, TensorGrowth
from distlog.analysis.failures.rank_ending import Ending
from distlog.analysis.failures.stack_text import user_line
from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.failed import crash
from distlog.analysis.findings.failed.restarts import in_its_attempt
from distlog.analysis.findings.finding import ERROR, Finding
from distlog.analysis.record import Record
from distlog.analysis.wording import at_step, size
from distlog.events.job import Failure
from distlog.events.out_of_memory import GpuHoldings, Reading, says_gpu_is_full

_LARGE_PART = 0.05  # of the GPU; a smaller part is not worth acting on
_LARGER_STEP = 1.1  # times the earlier peak; torch rounds the sizes in its error
END_OTHER_PROCESSES = (
    "Other processes on that GPU hold the memory that was needed. End them, and check that each"
    " rank uses only its own GPU, with `torch.cuda.set_device` and `map_location`."
)
_SHARD_OR_SHRINK = (
    "Shard the model and its optimizer over more GPUs, as FSDP does, or keep them in a smaller"
    " dtype. A smaller batch will not help much."
)
_SMALLER_STEP = (
    "Use a smaller batch and accumulate its gradients, checkpoint the activations, or use mixed"
    " precision."
)


def find(record: Record) -> Iterator[Finding]:
    for outcome in record.derived(endings.by_attempt):
        full = [ending for ending in outcome.ranks.values() if _message_of(ending)]
        if outcome.failed and full:
            number = outcome.attempt.number
            yield in_its_attempt(_finding(record, number, full), record, number)


def _message_of(ending: Ending) -> str | None:
    """Returns the error's text, or that of an error behind it, if it says that the GPU is full."""
    if not ending.failure or ending.trouble:
        return None
    failure = ending.failure.data
    return next(filter(says_gpu_is_full, [failure.message, *failure.causes]), None)


def _finding(record: Record, attempt: int, full: list[Ending]) -> Finding:
    first = min(full, key=lambda ending: ending.failure.time if ending.failure else 0)
    assert first.failure
    failure, message = first.failure.data, _message_of(first) or ""
    events = record.typed(GpuHoldings, attempt)
    holdings = next((event.data for event in reversed(events) if first.rank in event.ranks), None)
    readings = holdings.readings if holdings else []
    step, device = failure.state.current_step, gpu_memory.device_in(message)
    where = f" on {device}" if len(full) == 1 else " on their GPUs"
    finding = Finding(
        code="out_of_memory",
        severity=ERROR,
        ranks=sorted(ending.rank for ending in full),
        step=step,
        summary=f"{crash.who(full)} ran out of memory{where} {at_step(step)}.",
    )
    if not (figures := gpu_memory.figures_in(message)):
        finding.evidence = [f"{message.strip().splitlines()[0][:300]}{_in_line(failure)}"]
        finding.advice = (
            "The error does not say what held the memory. Look for other processes on that GPU. If"
            " there are none, use a smaller batch, which leaves more memory for CUDA and NCCL."
        )
        return finding
    growth = gpu_memory.growth_in(readings, figures.capacity)
    if growth:
        finding.summary += f" Its tensors had grown by {size(growth.bytes_a_step)} a step."
    finding.evidence = [
        f"Rank {first.rank} asked for {size(figures.wanted)}{_in_line(failure)}, when"
        f" {size(figures.free)} of {size(figures.capacity)} were free.",
        f"The GPU held: {', '.join(_parts(figures, holdings))}.",
        *_history(figures, readings, growth),
    ]
    finding.advice = _advice(figures, holdings, growth)
    return finding


def _in_line(failure: Failure) -> str:
    line = user_line(failure.stack)
    return f" in {line}" if line else ""


def _training_state_bytes(holdings: GpuHoldings | None) -> int:
    if not holdings:
        return 0
    return holdings.weights_bytes + holdings.gradients_bytes + holdings.optimizer_bytes


def _parts(figures: ErrorSizes, holdings: GpuHoldings | None) -> list[str]:
    parts = {"tensors": figures.allocated}
    if holdings and holdings.weights_bytes:
        rest = max(figures.allocated - _training_state_bytes(holdings), 0)
        parts = {
            "weights": holdings.weights_bytes,
            "gradients": holdings.gradients_bytes,
            "optimizer state": holdings.optimizer_bytes,
            "activations and other tensors": rest,
        }
    parts["the allocator's fragments"] = figures.fragments
    others = figures.of_other_processes
    if others is None:
        parts["CUDA, NCCL and any other processes"] = figures.outside_allocator
    else:
        parts["CUDA and NCCL"] = max(figures.outside_allocator - others, 0)
        parts["other processes"] = others
    return [f"{name} {size(amount)}" for name, amount in parts.items()]


def _is_larger_step(figures: ErrorSizes, readings: list[Reading]) -> bool:
    earlier = gpu_memory.settled(readings)
    needed = figures.allocated + figures.wanted
    return bool(earlier) and needed > _LARGER_STEP * earlier[-1].peak_bytes


def _history(
    figures: ErrorSizes, readings: list[Reading], growth: TensorGrowth | None
) -> list[str]:
    if growth:
        return [
            f"The allocated memory grew in every step, from step {growth.first_step} to"
            f" {growth.last_step}."
        ]
    if not (earlier := gpu_memory.settled(readings)):
        return []
    last = earlier[-1]
    text = (
        f"Up to step {last.step}, the allocated memory did not grow steadily, and peaked at"
        f" {size(last.peak_bytes)}."
    )
    if _is_larger_step(figures, readings):
        text += f" This step needed at least {size(figures.allocated + figures.wanted)}."
    return [text]


def _advice(figures: ErrorSizes, holdings: GpuHoldings | None, growth: TensorGrowth | None) -> str:
    """Names the first cause that explains the error, from the most specific one on."""
    lacking = max(figures.wanted - figures.free, _LARGE_PART * figures.capacity)
    if growth:
        return (
            "Look for tensors that the script keeps from step to step, such as losses or outputs in"
            " a list. Keep their `.item()` or `.detach().cpu()` instead."
        )
    if figures.allowed is not None and figures.wanted <= figures.free:
        return f"Raise the script's own limit of {size(figures.allowed)} on torch's allocator."
    if (figures.of_other_processes or 0) >= lacking:
        return END_OTHER_PROCESSES
    if figures.fragments >= lacking:
        return (
            "There was enough free memory, but it was fragmented. Set"
            " PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad the batches to a few sizes."
        )
    if holdings and _is_larger_step(figures, holdings.readings):
        return (
            "This step needed more memory than the earlier ones. Look for a larger batch, longer"
            " inputs or an evaluation in it, and limit its size."
        )
    is_state = _training_state_bytes(holdings) > (figures.allocated + figures.wanted) * 3 / 4
    if is_state:
        return _SHARD_OR_SHRINK
    if holdings and holdings.weights_bytes:
        return _SMALLER_STEP
    return "Use a smaller batch or model, or shard the model over more GPUs."


CHECK = Check(
    Stage.EXHAUSTION,
    find,
    {
        "out_of_memory": Scope(
            (facts.exceptions, facts.endings), "no rank ended with a GPU out of memory"
        )
    },
)
