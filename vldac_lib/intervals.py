"""95% confidence intervals."""

from collections.abc import Sequence
from statistics import stdev

import scipy


def compute_t_half_width(values: Sequence[float]) -> float:
    """Return half the width of Student's interval for the mean of two or more `values`."""
    return float(scipy.stats.t.ppf(0.975, len(values) - 1) * stdev(values) / len(values) ** 0.5)


def compute_wilson_interval(success_count: int, trial_count: int) -> tuple[float, float]:
    low, high = scipy.stats.binomtest(success_count, trial_count).proportion_ci(method="wilson")
    return float(low), float(high)
