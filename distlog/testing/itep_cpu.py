"""Provides CPU stand-ins for the FBGEMM operators that TorchRec's ITEP calls.

fbgemm-gpu-cpu ships none of the three pruning operators. This module defines any that are
missing and gives a CPU kernel to any that lack one; existing kernels are left alone.

Model: per table, `lookup[id]` is the physical row that holds logical id `id`. Row 0 is the
shared row of every id that has no row of its own. `util[id]` counts accesses. Pruning moves
rows from cold ids to hot ids that have none. FBGEMM's CUDA kernel estimates the hot/cold cut
from a 1-in-23 sample; this one computes it exactly, so counts are similar but not identical.
"""

import itertools
from typing import Any

import torch

_DECAY = 0.98
_libraries: list[Any] = []  # registrations last only as long as their library object


def _spans(buffer_offsets: Any) -> list[tuple[int, int]]:
    edges = buffer_offsets.tolist()
    return list(itertools.pairwise(edges))


def init_address_lookup(address_lookups: Any, buffer_offsets: Any, emb_sizes: Any) -> None:
    for (lo, hi), physical in zip(_spans(buffer_offsets), emb_sizes.tolist(), strict=False):
        ids = torch.arange(hi - lo)
        address_lookups[lo:hi] = ids * (ids < physical)


def prune_embedding_tables(
    iter: Any,
    pruning_interval: Any,
    address_lookups: Any,
    row_utils: Any,
    buffer_offsets: Any,
    emb_sizes: Any,
) -> Any:
    if iter > pruning_interval:
        row_utils.mul_(_DECAY)
    moved, offsets = [], [0]
    for (lo, hi), physical in zip(_spans(buffer_offsets), emb_sizes.tolist(), strict=False):
        lookup, util = address_lookups[lo:hi], row_utils[lo:hi]
        if hi > lo:
            hot = util > util.kthvalue(max(hi - lo - physical, 0) + 1).values
            givers = (~hot & (lookup != 0)).nonzero().flatten()
            takers = (hot & (lookup == 0)).nonzero().flatten()
            count = min(len(givers), len(takers))
            rows = lookup[givers[:count]]
            lookup[givers[:count]] = 0
            lookup[takers[:count]] = rows
            moved.append(rows)
        else:
            count = 0
        offsets.append(offsets[-1] + count)
    total = offsets[-1]
    # Like the CUDA kernel, never return an empty index tensor.
    return (
        (torch.cat(moved) if total else torch.zeros(1, dtype=torch.int64)),
        torch.tensor(offsets),
        total,
    )


def remap_indices_update_utils(
    iter: Any,
    buffer_idx: Any,
    feature_lengths: Any,
    feature_offsets: Any,
    values: Any,
    address_lookup: Any,
    row_util: Any,
    buffer_offsets: Any,
    full_values_list: Any = None,
    update_util: Any = None,
) -> Any:
    if update_util is None:
        update_util = iter < 10 or (iter < 100 and (iter + 1) % 19 == 0) or (iter + 1) % 39 == 0
    spans = _spans(buffer_offsets)
    features = zip(
        buffer_idx.tolist(), feature_offsets.tolist(), feature_lengths.tolist(), strict=False
    )
    for position, (table, start, length) in enumerate(features):
        lo, hi = spans[table]
        ids = values[start : start + length]
        if update_util and length:
            counted = (ids if full_values_list is None else full_values_list[position]).long()
            row_util[lo:hi].index_add_(0, counted, torch.ones(len(counted)))
        ids.copy_(address_lookup[lo:hi][ids.long()])  # in place, as in FBGEMM
    return values


_OPS: dict[Any, str] = {
    init_address_lookup: "(Tensor address_lookups, Tensor buffer_offsets, Tensor emb_sizes) -> ()",
    prune_embedding_tables: "(int iter, int pruning_interval, Tensor address_lookups, "
    "Tensor row_utils, Tensor buffer_offsets, Tensor emb_sizes) -> (Tensor, Tensor, int)",
    remap_indices_update_utils: "(int iter, Tensor buffer_idx, Tensor feature_lengths, "
    "Tensor feature_offsets, Tensor values, Tensor address_lookup, Tensor(a!) row_util, "
    "Tensor buffer_offsets, Tensor[]? full_values_list=None, bool? update_util=None) -> Tensor",
}


def _reset_rows_on_cpu() -> None:
    """fbgemm::reset_weight_momentum is not given the host weights, so a CPU kernel could not
    reach them: the table-batched module's method has to be replaced instead."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as training
    from fbgemm_gpu.split_embedding_configs import EmbOptimType

    kernel = training.SplitTableBatchedEmbeddingBagsCodegen
    original = kernel.reset_embedding_weight_momentum

    def reset(
        self: Any,
        pruned_indices: Any,
        pruned_indices_offsets: Any,
        logical_table_ids: Any,
        buffer_ids: Any,
    ) -> None:
        if not self.use_cpu or self.optimizer != EmbOptimType.EXACT_ROWWISE_ADAGRAD:
            original(self, pruned_indices, pruned_indices_offsets, logical_table_ids, buffer_ids)
            return
        weights, states = self.split_embedding_weights(), self.split_optimizer_states()
        spans = _spans(pruned_indices_offsets)
        for feature, buffer in zip(logical_table_ids.tolist(), buffer_ids.tolist(), strict=False):
            table, rows = self.feature_table_map[feature], pruned_indices[slice(*spans[buffer])]
            weights[table][rows] = 0
            states[table][0][rows] = 0

    kernel.reset_embedding_weight_momentum = reset


def _keep_empty_ranks_on_cpu() -> None:
    """TorchRec picks 'cuda' for the ITEP buffers of a rank that holds no pruned table."""
    from torchrec.modules.itep_modules import GenericITEPModule

    original = GenericITEPModule.create_itep_buffers

    def create(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.current_device.type == "cuda" and not torch.cuda.is_available():
            self.current_device = torch.device("cpu")
        return original(self, *args, **kwargs)

    GenericITEPModule.create_itep_buffers = create


def install_itep_cpu_ops() -> None:
    """Lets ITEP train on CPU, for tests and demos. Call it before the model is sharded."""
    if _libraries:
        return
    import fbgemm_gpu  # noqa: F401  (its own definitions must come first)

    library = torch.library.Library("fbgemm", "FRAGMENT")
    _libraries.append(library)
    for kernel, signature in _OPS.items():
        name = kernel.__name__
        if not hasattr(torch.ops.fbgemm, name):
            library.define(name + signature)
        if not torch._C._dispatch_has_kernel_for_dispatch_key(f"fbgemm::{name}", "CPU"):
            library.impl(name, kernel, "CPU")
    _reset_rows_on_cpu()
    _keep_empty_ranks_on_cpu()
