"""Hands measured miss rates to the planner, which sizes UVM caches from them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torchrec.distributed.planner.proposers import EmbeddingOffloadScaleupProposer
from torchrec.distributed.planner.shard_estimators import EmbeddingOffloadStats

from distlog.analysis.training.ids import TableIds

_BINS = 2000  # cache sizes at which the planner is given a table's miss rate
proposer = EmbeddingOffloadScaleupProposer


def add_statistics(constraints: dict[str, Any], curves: Mapping[str, TableIds]) -> None:
    for name, ids in curves.items():
        constraints[name].cache_params.stats = statistics(ids)


def statistics(ids: TableIds) -> Any:
    """TorchRec takes the lookups by the cache size at which they first hit, in equal bins."""
    rates = np.array([ids.miss_rate_at(rows) for rows in np.linspace(0, ids.rows, _BINS + 1)])
    rates[-1] = 0  # only a cache of the whole table is sure to hold a new id
    return EmbeddingOffloadStats(
        cacheability=float(rates.mean()),  # the area under the curve: lower is better
        expected_lookups=max(round(ids.lookups / ids.batches), 1),
        mrc_hist_counts=torch.from_numpy(-np.diff(rates) * ids.lookups),
        height=ids.rows,
    )
