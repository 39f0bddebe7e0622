"""The interface of models that can attribute a score to its sources."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from recbole_stgcan.data.sequences import SequenceBatch


@dataclass(frozen=True)
class Explanation:
    """The attribution of one venue's score.

    Attributes:
        terms: Named additive terms, whose sum is the score.
        visits: The weight of each of the user's own visits, by check-in row.
        others: The weight of each other user, by user index.
    """

    terms: dict[str, float]
    visits: dict[int, float]
    others: dict[int, float]


class Explainable(ABC):
    """A model that can explain its scores."""

    @abstractmethod
    def explain_scores(self, sequences: SequenceBatch, venues: np.ndarray) -> list[Explanation]:
        """Return one explanation for each of `venues` [C]. `sequences` must contain exactly one query."""
