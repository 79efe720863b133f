"""Which threads of a block share a reduction, and how they meet."""

import pytest

from fx_fuser.schedule.schedule import Schedule, Tiling
from fx_fuser.schedule.teams import TeamShape, team_shape
from tests.support.parts import axes, over

i, j = axes(i=64, j=4096)


def block(rows, columns, **flags):
    return Schedule("by hand", (Tiling((i.atom,), **rows), Tiling((j.atom,), **columns)), **flags)


@pytest.mark.parametrize(
    ("down", "across", "reduced", "size", "stride", "lanes", "slots"),
    [
        (8, 32, j, 32, 1, 32, 0),
        (8, 32, i, 8, 32, 1, 256),
        (1, 128, j, 128, 1, 32, 4),
        (16, 8, i, 16, 8, 4, 32),
        (32, 4, j, 4, 1, 4, 0),
    ],
    ids=["a row is a warp", "a column crosses warps", "a row is 4 warps", "4 of a column in a warp", "short rows"],
)
def test_members_within_a_warp_shuffle_and_warps_meet_in_slots(down, across, reduced, size, stride, lanes, slots):
    team = team_shape(block({"threads": down}, {"threads": across}), over(reduced))
    assert (team, team.lanes, team.slots) == (TeamShape(size, stride, down * across, 1), lanes, slots)


def test_a_team_spans_blocks_only_in_a_cluster():
    apart, together = (team_shape(block({}, {"threads": 32, "blocks": 4}, cluster=x), over(j)) for x in (False, True))
    assert (apart.blocks, apart.slots, together.blocks, together.slots) == (1, 0, 4, 1)


def test_a_block_adds_up_its_slots_once_for_many_states_or_for_a_cluster():
    columns = team_shape(block({"threads": 8}, {"threads": 32}), over(i))
    assert (columns.adds_up(held=1), columns.adds_up(held=8)) == (False, True)
    assert team_shape(block({}, {"threads": 32, "blocks": 4}, cluster=True), over(j)).adds_up(held=1)


def test_a_row_of_a_tensor_core_fragment_lies_in_four_lanes():
    fragment = block({"warps": 4, "unroll": 2, "threads": 8}, {"threads": 4, "vector": 2})
    assert team_shape(fragment, over(j)) == TeamShape(size=4, stride=1, threads=128, blocks=1)
