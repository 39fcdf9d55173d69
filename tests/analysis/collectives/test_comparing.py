"""The quick pass over a group's calls rules out no position at which ranks clash."""

from hypothesis import given, settings
from hypothesis import strategies as st

from distlog.analysis.collectives import comparing
from distlog.analysis.collectives.ledgers import GroupCalls
from distlog.analysis.collectives.rank_calls import Call
from distlog.events.collectives import PAIR, CallSite, Group

SITES = st.builds(
    CallSite,
    number=st.just(0),
    group=st.just(0),
    op=st.sampled_from(["all_reduce", "all_to_all", "unknown"]),
    dtype=st.sampled_from(["float32", "int64"]),
    issuer=st.sampled_from([None, "DDP"]),
    joined=st.booleans(),
)
PARTS = {
    "made": SITES,
    "shape": st.sampled_from([None, [1]]),
    "values": st.integers(0, 2),
    "received": st.integers(-1, 2),
}


@settings(max_examples=300)
@given(st.fixed_dictionaries(PARTS), st.sampled_from(sorted(PARTS)), st.data())
def test_one_ranks_call_differs_in_one_part(usual, changed, data):
    odd = usual | {changed: data.draw(PARTS[changed])}
    calls = {
        rank: {1: Call(position=1, step=0, state=0, time=0.0, **parts)}
        for rank, parts in enumerate([usual, usual, odd])
    }
    event = Group(number=0, name="0", ranks="0-2", backend="gloo")
    group = GroupCalls(event, [0, 1, 2], calls=calls)
    thorough = comparing._clash(group, 1, group.at(1))
    found = comparing.first_clash(group, only_certain=False)
    assert (found and found.sides) == (thorough and thorough.sides)


def test_a_send_and_its_receive_clash_where_both_sizes_are_known_and_differ():
    def calls(op, sizes):
        made = CallSite(number=0, group=0, op=op)
        return {at: Call(at, 0, made, 0, 0.0, [size], size) for at, size in enumerate(sizes, 1)}

    def clash(sent, received):
        event = Group(number=0, name="0", ranks="0-1", backend="gloo", holds=PAIR, sender=0)
        pair = GroupCalls(event, [0, 1], calls={0: calls("send", sent), 1: calls("recv", received)})
        return comparing.first_clash(pair, only_certain=False)

    assert clash([4, 8, 2], [4, -1]) is None
    assert clash([4, 8, 2], [4, 8, 3]).position == 3
