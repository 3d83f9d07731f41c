"""Minimises a function of member weights."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

# Takes rho and ln(rho / uniform); returns the value and its gradient in rho.
Objective = Callable[[np.ndarray, np.ndarray], tuple[float, np.ndarray]]


def minimise_over_weights(objective: Objective, size: int) -> np.ndarray:
    """L-BFGS on rho = softmax(w), from uniform weights."""
    if size == 1:
        return np.ones(1)

    def in_logits(logits: np.ndarray) -> tuple[float, np.ndarray]:
        log_rho = log_softmax(logits)
        rho = np.exp(log_rho)
        value, gradient = objective(rho, log_rho + np.log(size))
        return value, rho * (gradient - rho @ gradient)

    options = {"maxiter": 200, "ftol": 1e-11, "gtol": 1e-8}
    found = minimize(in_logits, np.zeros(size), jac=True, method="L-BFGS-B", options=options)
    return softmax(found.x if np.isfinite(found.x).all() else np.zeros(size))
