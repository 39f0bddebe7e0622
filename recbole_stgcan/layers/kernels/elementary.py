"""Elementary float32 functions that LLVM can vectorize. It would call `math.log` and `math.exp` once per element."""

import math

import numpy as np

from recbole_stgcan.index.jit import inline_jit

# A Python float would promote a whole expression to float64, which halves the vector width.
ZERO = np.float32(0)
ONE = np.float32(1)
LN_2 = np.float32(math.log(2))
MANTISSA_BIT_COUNT = 23
EXPONENT_BIAS = 127
MAX_EXP_ARGUMENT = np.float32(80)
SQRT_HALF_BITS = int(np.float32(math.sqrt(0.5)).view(np.int32))
LOG_COEFFICIENTS = tuple(np.float32(2 / power) for power in (1, 3, 5, 7))
EXP_COEFFICIENTS = tuple(np.float32(1 / math.factorial(power)) for power in range(7))


@inline_jit
def compute_log(value: np.float32) -> np.float32:
    """Return the natural logarithm of a positive, normal `value`, with a relative error below 1e-6."""
    bits = np.float32(value).view(np.int32)
    exponent = np.int32(bits - SQRT_HALF_BITS) >> MANTISSA_BIT_COUNT
    mantissa = np.int32(bits - (exponent << MANTISSA_BIT_COUNT)).view(np.float32)  # in [√½, √2)
    ratio = (mantissa - ONE) / (mantissa + ONE)  # log(mantissa) = 2 artanh(ratio)
    square = ratio * ratio
    c1, c3, c5, c7 = LOG_COEFFICIENTS
    return np.float32(exponent) * LN_2 + ratio * (c1 + square * (c3 + square * (c5 + square * c7)))


@inline_jit
def compute_log1p(value: np.float32) -> np.float32:
    """Return log(1 + `value`) for `value` >= 0. Near 0, its absolute error is that of the float32 sum."""
    return compute_log(ONE + np.float32(value))


@inline_jit
def compute_exp(value: np.float32) -> np.float32:
    """Return e to the power of `value`, which is clamped to ±80, with a relative error below 1e-5."""
    value = min(max(value, -MAX_EXP_ARGUMENT), MAX_EXP_ARGUMENT)
    exponent = np.floor(value / LN_2 + np.float32(0.5))
    x = value - exponent * LN_2  # in ±log(2) / 2, where the Taylor series converges quickly
    c0, c1, c2, c3, c4, c5, c6 = EXP_COEFFICIENTS
    power_of_two = np.int32((np.int32(exponent) + EXPONENT_BIAS) << MANTISSA_BIT_COUNT).view(np.float32)
    return power_of_two * (c0 + x * (c1 + x * (c2 + x * (c3 + x * (c4 + x * (c5 + x * c6))))))


@inline_jit
def compute_sigmoid(value: np.float32) -> np.float32:
    """Return the logistic function of `value`."""
    return ONE / (ONE + compute_exp(-value))


@inline_jit
def write_distances(origin_km: np.ndarray, point_km: np.ndarray, count: int, distance_km: np.ndarray) -> None:
    """Write the distances from `origin_km` [3] to the first `count` columns of `point_km` [3, N], both float64."""
    x, y, z = origin_km[0], origin_km[1], origin_km[2]
    for index in range(count):
        dx = np.float32(point_km[0, index] - x)
        dy = np.float32(point_km[1, index] - y)
        dz = np.float32(point_km[2, index] - z)
        distance_km[index] = np.sqrt(dx * dx + dy * dy + dz * dz)  # Numba compiles `** 2` to a loop.
