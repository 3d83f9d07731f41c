"""The binary KL divergence, its inverses, and the PAC-Bayes-kl budget."""

import math
from collections.abc import Callable

import numpy as np
from scipy.special import xlogy

# The constant 2 * sqrt(n) in the PAC-Bayes-kl inequality is proved from 8 examples up.
MIN_EXAMPLES = 8


def binary_kl(q: float, p: float) -> float:
    """kl(q, p) = q ln(q/p) + (1-q) ln((1-q)/(1-p)), for 0 < p < 1."""
    first = q * (math.log(q) - math.log(p)) if q > 0 else 0.0
    second = (1 - q) * (math.log1p(-q) - math.log1p(-p)) if q < 1 else 0.0
    return first + second


def bisect_outward(
    is_inside: Callable[[float], bool], inside: float, outside: float, steps: int = 56
) -> float:
    """Where `is_inside` stops holding. Returns the outer end, so rounding only loosens a bound."""
    for _ in range(steps):
        middle = (inside + outside) / 2
        if middle in (inside, outside):
            break
        if is_inside(middle):
            inside = middle
        else:
            outside = middle
    return outside


def kl_upper(q: float, budget: float) -> float:
    """The largest p with kl(q, p) <= budget; q is clamped to [0, 1]."""
    q = min(max(float(q), 0.0), 1.0)
    return bisect_outward(lambda p: binary_kl(q, p) <= budget, q, 1.0)


def kl_lower(q: float, budget: float) -> float:
    """The smallest p with kl(q, p) <= budget; q is clamped to [0, 1]."""
    q = min(max(float(q), 0.0), 1.0)
    return bisect_outward(lambda p: binary_kl(q, p) <= budget, q, 0.0)


def kl_from_uniform(rho: np.ndarray) -> float:
    """KL(rho || pi) for the uniform prior pi over the members."""
    return max(0.0, float(xlogy(rho, rho * len(rho)).sum()))


def kl_budget(divergence: float, examples: int, delta: float, events: int = 1) -> float:
    """(divergence + ln(2 * events * sqrt(n) / delta)) / n, for `events` sharing one delta."""
    return (divergence + math.log(2 * events * math.sqrt(examples) / delta)) / examples
