import numpy as np
import pytest

from rpl_jax import InputError, Table
from rpl_jax.synthesis import choose_target_clips, choose_unknowns


def create_planar_table(degrees, speakers=None):
    """Create 2-D embeddings at these angles. By default, each angle is also a speaker's name."""
    angles = np.radians(degrees)
    return Table(7 * np.stack([np.cos(angles), np.sin(angles)], axis=1), speakers or degrees)


TARGETS = create_planar_table([-5, 5, 90], ["ann", "ann", "bo"])


def test_each_target_selects_its_nearest_and_farthest_eligible_speaker():
    # The mean cosine is below 0.3 from 110 to 340 degrees.
    voices = create_planar_table([45, 100, 120, 185, 225, 265, 330, 350])
    expected_order = ["330", "185", "120", "265", "225"]
    for count in range(1, 8):
        selected = choose_unknowns(voices, TARGETS, count=count)
        assert set(selected.speakers) == set(expected_order[:count])
    with pytest.raises(InputError, match=r"the lowest is 0\.41"):
        choose_unknowns(voices[:2], TARGETS)


def test_a_target_keeps_its_three_nearest_clips():
    clones = create_planar_table([50, 10, -20, 80, 30, 0], ["ann"] * 5 + ["bo"])
    assert choose_target_clips(clones, TARGETS).ids.tolist() == ["1", "2", "4", "5"]
    with pytest.raises(InputError, match="'cy' is not in"):
        choose_target_clips(create_planar_table([0], ["cy"]), TARGETS)
    with pytest.raises(InputError, match="3 dimensions"):
        choose_target_clips(Table([1, 2, 3], ["ann"]), TARGETS)
