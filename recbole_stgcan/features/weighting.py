"""Weights in [0, 1]. They are rational functions, because a division costs a tenth of an exponential."""

from recbole_stgcan.data.units import DAY_S
from recbole_stgcan.index.jit import inline_jit


@inline_jit
def compute_bell_kernel(offset: float, width: float) -> float:
    """Return a weight that is 1 at `offset` 0 and 1/4 at `width`, and then falls with the fourth power."""
    root = width * width / (width * width + offset * offset)
    return root * root


@inline_jit
def compute_decay(age: float, scale: float) -> float:
    """Return a weight that is 1 at `age` 0 and 1/4 at `scale`, and then falls with the square."""
    root = scale / (scale + age)
    return root * root


@inline_jit
def compute_gap_similarity(first_gap_s: float, second_gap_s: float) -> float:
    """Return a weight that is 1 for equal time gaps, and about 1/5 if one is four times the other."""
    first = first_gap_s + 120.0
    second = second_gap_s + 120.0
    root = 4 * first * second / ((first + second) * (first + second))
    return root * root * root * root


@inline_jit
def compute_time_of_day_distance(first_s: int, second_s: int) -> float:
    """Return the circular distance in seconds between two times of day."""
    difference_s = abs(first_s - second_s) % DAY_S
    return float(min(difference_s, DAY_S - difference_s))
