"""Synthetic events, and the plain way to fold them."""

import collections
import heapq
import json
import random

from distlog.store import layout

LOG = '{"level":"INFO","logger":"trainer","message":"%s","site":"train.py:%d","source":"logging"}'
LINE = '{"seq":%d,"us":%d,"kind":"%s","data":%s,"step":%d}\n'


def write_run(run, ranks, events):
    """Six of every ten events are equal on all ranks. The others hold random numbers."""
    layout.create_run(run, layout.Identity.new(run.name))
    folder = run / layout.SPOOLS / layout.new_folder()
    folder.mkdir(parents=True)
    for rank in range(ranks):
        draw, writer = random.Random(rank), layout.Writer.new(0, rank)
        with open(folder / writer.segment_name(layout.BULK, 0), "w") as file:
            for seq in range(events // ranks):
                step, slot = divmod(seq, 10)
                kind, data = (
                    "log",
                    LOG % (f"finished phase {slot} of step {step} in epoch 0", 40 + slot),
                )
                if slot == 6:
                    data = LOG % (f"step {step} has loss {draw.random():.5f} on rank {rank}", 90)
                elif slot > 6:
                    kind, data = "batch", _fields(draw, rank, slot)
                us = 1_800_000_000_000_000 + seq * 5000 + draw.randrange(2000)
                file.write(LINE % (seq, us, kind, data, step))


def _fields(draw, rank, slot):
    return (
        f'{{"ids":{draw.randrange(40_000, 50_000)},"loader_ms":{draw.random() * 9:.2f},'
        f'"loss":{draw.random():.4f},"phase":"train","shard":{rank},"table":"t_feature_{slot}"}}'
    )


def fold(events_by_rank):
    """Rows of equal events with their ranks, from streams of dicts in time order."""

    def tagged(rank, events):
        return ((event["us"], rank, event) for event in events)

    rows, seen = {}, collections.Counter()
    for us, rank, event in heapq.merge(*(tagged(*item) for item in events_by_rank.items())):
        key = event["kind"], event["step"], json.dumps(event["data"], sort_keys=True)
        seen[rank, key] += 1
        rows.setdefault((key, seen[rank, key]), []).append((rank, event["seq"], us))
    return rows


def merge_with_heapq(run, target):
    def events(path):
        with open(path) as file:
            yield from map(json.loads, file)

    rows = fold({s.writer.rank: events(s.path) for s in layout.run_segments(run)})
    with open(target, "w") as file:
        for ((kind, step, data), _), members in rows.items():
            file.write(json.dumps({"kind": kind, "step": step, "data": data, "of": members}) + "\n")
    return len(rows)
