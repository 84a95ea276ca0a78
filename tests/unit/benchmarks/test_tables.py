"""Measurements become the right figures, shown with the right uncertainty."""

import pytest
from render import format_cell
from tables import mean, paired_ratio, ratio, spread


@pytest.mark.parametrize(
    ("samples", "shown"),
    [
        ([1500, 1200, 9000], "1,500 (1,200 to 9,000)"),
        ([4.04, 2.4, 4.5], "4.0 (2.4 to 4.5)"),
        ([0.634], "0.63"),
    ],
)
def test_spread_shows_the_median_and_the_range(samples, shown):
    assert format_cell(spread(samples)) == shown


def test_ratio_is_within_noise_only_if_the_ranges_overlap():
    assert format_cell(ratio([10, 12, 14], [5, 6, 7])) == "2.00"
    assert format_cell(ratio([10, 12, 14], [5, 6, 11])) == "2.00, within noise"


def test_ratio_to_a_median_of_zero_is_none():
    assert ratio([1.0], [0.0]) == "none"


def test_paired_ratio_cancels_drift_that_both_sides_share():
    assert format_cell(paired_ratio([11, 22, 44], [10, 20, 40])) == "1.100 ± 0.000"


def test_paired_ratio_is_a_geometric_mean_with_its_standard_error():
    assert format_cell(paired_ratio([2, 1], [1, 2])) == "1.000 ± 0.693"


def test_a_single_sample_has_no_standard_error():
    assert format_cell(paired_ratio([3], [2])) == "1.500"
    assert format_cell(mean([3], digits=1)) == "3.0"
