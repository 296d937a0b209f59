"""Whoever chooses for a learned policy: a trained model, a teacher, or a learner."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlsched.core.view import View
from mlsched.model.job import Job

if TYPE_CHECKING:
    from mlsched.policies.learned.board import Board

Floats = NDArray[np.floating[Any]]
#: No choice has more candidates.
WINDOW = 256


class Choice(NamedTuple):
    """One of several candidates. Only legal ones are offered."""

    #: `order`, `node`, `relief` or `size`.
    kind: str
    #: The features of each candidate.
    rows: Floats
    view: View
    #: The candidates, if they are jobs; or the one job whose task is being placed.
    jobs: Sequence[Job] = ()
    #: The candidate that another policy would take.
    advice: Callable[[Any], int] = lambda teacher: 0


class Agent(ABC):
    #: What `why` calls it.
    label = "a learner"

    @abstractmethod
    def choose(self, choice: Choice) -> int: ...

    def allocate(self, board: "Board") -> None:
        """Add workers and servers step by step. The first candidate is to stop."""
        while steps := board.legal_steps()[: WINDOW - 1]:
            if not (chosen := self.choose(Choice("size", board.describe(steps), board.view))):
                return
            board.take(*steps[chosen - 1])


def as_rows(rows: Sequence[Sequence[float]]) -> Floats:
    return np.array(rows, dtype=np.float32)
