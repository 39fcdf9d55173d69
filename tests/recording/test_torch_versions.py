"""What stands in for the parts that older versions of torch lack."""

import datetime

import pytest
import torch.distributed as dist

from distlog.recording.torch_versions import NumberedKeys


@pytest.fixture
def store():
    store = dist.HashStore()
    store.set_timeout(datetime.timedelta(seconds=0.1))
    return store


def test_items_come_in_order_and_leave_no_key_behind(store):
    for item in (b"a", b"b", b"c"):
        NumberedKeys(store).queue_push("inbox", item)
    reader = NumberedKeys(store)
    assert [reader.queue_pop("inbox") for _ in range(3)] == [b"a", b"b", b"c"]
    assert store.num_keys() == 1  # the counter


def test_a_sender_that_died_half_way_holds_up_nobody(store):
    store.add("inbox", 1)
    NumberedKeys(store).queue_push("inbox", b"later")
    assert NumberedKeys(store).queue_pop("inbox") == b"later"


def test_an_empty_queue_times_out_and_still_gives_the_next_item(store):
    reader = NumberedKeys(store)
    with pytest.raises(RuntimeError):
        reader.queue_pop("inbox")
    reader.queue_push("inbox", b"a")
    assert reader.queue_pop("inbox") == b"a"
