"""EASE (Steck, WWW 2019), the baseline of discovery: a linear item-item model with a closed-form solution."""

from collections.abc import Callable

import numpy as np
from scipy import linalg, sparse

MAX_MATRIX_SIZE = 8192  # the side of the inverted float32 matrix, which then takes 256 MiB
BLOCK_SIZE = 1024


def fit_ease(visits: sparse.csr_array, regularization: float) -> Callable[[np.ndarray], np.ndarray]:
    """Fit EASE by inverting the Gram matrix of the users or of the venues, whichever is smaller.

    The result is exact unless both exceed `MAX_MATRIX_SIZE`. Then only that many of the most visited venues are
    modeled, and the others score 0.

    Args:
        visits: [users, venues] float32, 1 where the user has visited the venue.
        regularization: The weight of the L2 penalty.

    Returns:
        A function from user indices [B] to scores [B, venues], which are valid for unvisited venues.
    """
    visitor_counts = visits.sum(0)
    users = np.flatnonzero(visits.sum(1))
    venues = np.argsort(-visitor_counts, kind="stable")[: np.count_nonzero(visitor_counts)]
    if len(users) <= min(len(venues), MAX_MATRIX_SIZE):
        # By the Woodbury identity, X (X'X + rI)^-1 = (XX' + rI)^-1 X.
        by_venue = visits[users].T.tocsr()
        inverse = _invert_gram_matrix(by_venue, regularization)
        blocks = (by_venue[start : start + BLOCK_SIZE] for start in range(0, visits.shape[1], BLOCK_SIZE))
        diagonal = (1 - np.concatenate([block.multiply(block @ inverse).sum(1) for block in blocks])) / regularization
        return lambda batch: -(by_venue @ inverse[users.searchsorted(batch)].T).T / diagonal
    venues = venues[:MAX_MATRIX_SIZE]
    modeled = visits[:, venues]
    weights = _invert_gram_matrix(modeled, regularization)
    weights /= -weights.diagonal()

    def score_users(batch: np.ndarray) -> np.ndarray:
        scores = np.zeros((len(batch), visits.shape[1]), np.float32)
        scores[:, venues] = modeled[batch] @ weights
        return scores

    return score_users


def _invert_gram_matrix(matrix: sparse.csr_array, regularization: float) -> np.ndarray:
    """Return the inverse of `matrix.T @ matrix + regularization * I`, in C order."""
    gram = (matrix.T @ matrix).toarray(order="F")
    gram[np.diag_indices_from(gram)] += regularization
    return linalg.inv(gram, overwrite_a=True, check_finite=False, assume_a="pos").T
