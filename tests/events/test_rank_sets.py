"""Events hold any group of a mesh in a few characters, and users still read ranges."""

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distlog.events.ranks import encode_ranks, format_ranks, name_ranks, parse_ranks

MESH = numpy.arange(131_072).reshape(16, 512, 2, 8)


@pytest.mark.parametrize(
    "group",
    [MESH, MESH[..., 3], MESH[5, :, 1, 2], MESH[:, :, 1], MESH[:, 7, :, 2], MESH[:, ::2, 0, 2:4]],
    ids=["all", "three_axes", "one_axis", "blocks", "two_strides", "blocks_at_two_strides"],
)
def test_a_group_of_a_mesh_of_131072_ranks_is_short(group):
    ranks = group.flatten().tolist()
    text = encode_ranks(ranks)
    assert len(text) < 30 and parse_ranks(text) == ranks


def test_a_small_set_is_stored_as_users_read_it():
    assert encode_ranks([6, 0, 2, 4, 8, 9]) == "0,2,4,6,8-9"


def test_users_never_read_a_stride():
    assert format_ranks(range(0, 400, 2)) == ",".join(map(str, range(0, 400, 2)))
    assert name_ranks(range(0, 400, 2)) == "200 ranks (0,2,4,6,8,10,...)"


def test_a_stride_repeats_all_that_stands_before_it():
    assert parse_ranks("1-2/4x2/100x2,9") == [1, 2, 5, 6, 9, 101, 102, 105, 106]


@given(st.sets(st.integers(0, 30), min_size=1), st.integers(1, 50), st.sets(st.integers(0, 2000)))
def test_any_set_survives_and_is_no_longer_than_its_ranges(block, stride, strays):
    ranks = strays | {rank + stride * copy for rank in block for copy in range(30)}
    text = encode_ranks(ranks)
    assert parse_ranks(text) == sorted(ranks) and len(text) <= len(format_ranks(ranks))


@pytest.mark.parametrize(
    "text", ["0/0x5", "0-7/4x2", "0/8x0", "0/8", "0/8x999999999999", "0/2x131072," * 4]
)
def test_a_damaged_stride_is_refused(text):
    with pytest.raises(ValueError, match=r"not a set of ranks|not between"):
        parse_ranks(text)
