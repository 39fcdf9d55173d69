"""Exact answers about a stream of ids, by the plainest means."""

import collections


def lru_miss_rate(ids, rows):
    cache, misses = collections.OrderedDict(), 0
    for id_ in ids:
        if id_ in cache:
            cache.move_to_end(id_)
        else:
            misses += 1
            cache[id_] = None
            if len(cache) > rows:
                cache.popitem(last=False)
    return misses / len(ids)


def rows_for_99_percent(ids):
    covered = 0
    for rows, (_, lookups) in enumerate(collections.Counter(ids).most_common(), 1):
        covered += lookups
        if covered >= 0.99 * len(ids):
            return rows
