"""Only the two ends can read or write what is sealed."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distlog.transport.sealing import CollectorSeal, KeyPair, NodeSeal

NODE, COLLECTOR, STRANGER = (KeyPair.new() for _ in range(3))


def ends():
    return NodeSeal(NODE, COLLECTOR.public), CollectorSeal(COLLECTOR, frozenset([NODE.public]))


def flips(message):
    for place in range(len(message)):
        yield message[:place] + bytes([message[place] ^ 1]) + message[place + 1 :]


def test_a_batch_and_its_answer_arrive_and_neither_shows_on_the_way():
    node, collector = ends()
    message = node.seal(b"the batch")
    opened = collector.open(message)
    assert (opened.content, opened.is_from_member, opened.is_replay) == (b"the batch", True, False)
    answer = opened.seal_answer(b"the answer")
    assert node.open_answer(answer) == b"the answer"
    assert b"the batch" not in message and b"the answer" not in answer


def test_knowing_both_public_keys_is_not_enough_to_read_or_to_pose_as_a_node():
    node, collector = ends()
    posing_as_collector = CollectorSeal(KeyPair(STRANGER.private, COLLECTOR.public))
    assert posing_as_collector.open(node.seal(b"batch")) is None
    posing_as_node = NodeSeal(KeyPair(STRANGER.private, NODE.public), COLLECTOR.public)
    assert collector.open(posing_as_node.seal(b"batch")) is None
    assert not collector.open(NodeSeal(STRANGER, COLLECTOR.public).seal(b"batch")).is_from_member


def test_a_change_to_any_byte_is_refused_and_does_not_spoil_the_true_message():
    node, collector = ends()
    message = node.seal(b"batch")
    assert not any(map(collector.open, flips(message)))
    opened = collector.open(message)
    assert not opened.is_replay
    assert not any(map(node.open_answer, flips(opened.seal_answer(b"answer"))))


def test_a_replay_is_known_and_a_new_node_process_is_none():
    node, collector = ends()
    first, second = node.seal(b"first"), node.seal(b"second")
    after_restart = NodeSeal(NODE, COLLECTOR.public).seal(b"first")
    messages = [first, first, second, first, after_restart]
    assert [collector.open(m).is_replay for m in messages] == [False, True, False, True, False]


def test_neither_an_earlier_answer_nor_the_batch_itself_passes_as_the_answer():
    node, collector = ends()
    earlier = collector.open(node.seal(b"first")).seal_answer(b"answer")
    message = node.seal(b"second")
    assert node.open_answer(earlier) is None
    assert not any(node.open_answer(message[start:]) for start in range(len(message)))


@pytest.mark.parametrize("message", [b"", bytes(40), bytes(100), NODE.public + bytes(12)], ids=len)
def test_a_short_message_or_a_key_of_zeros_is_refused(message):
    node, collector = ends()
    assert collector.open(message) is None
    assert node.open_answer(message) is None


@given(st.binary(max_size=200))
def test_garbage_under_a_members_key_is_refused(garbage):
    assert ends()[1].open(NODE.public + garbage) is None


def test_a_printed_key_pair_hides_its_private_half():
    assert repr(NODE.private) not in repr(NODE) and NODE.private.hex() not in repr(NODE)
