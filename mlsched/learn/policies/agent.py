"""The interface of what chooses for a learned policy: a trained model, a teacher or a learner."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlsched.model.job import Job
from mlsched.scheduling.view import View

if TYPE_CHECKING:
    from mlsched.learn.policies.sizing_state import SizingState

Floats = NDArray[np.floating[Any]]
#: The most candidates in one choice.
WINDOW = 256


class Choice(NamedTuple):
    """A decision among several candidates, all of which are legal."""

    #: `order`, `node`, `relief` or `size`.
    kind: str
    #: The features of each candidate.
    rows: Floats
    view: View
    #: The candidates, if they are jobs; or the one job whose task is being placed.
    jobs: Sequence[Job] = ()
    #: Returns the index of the candidate that a given teacher policy would take.
    advice: Callable[[Any], int] = lambda teacher: 0


class Agent(ABC):
    #: The name that `why` shows.
    label = "a learner"

    @abstractmethod
    def choose(self, choice: Choice) -> int: ...

    def allocate(self, state: "SizingState") -> None:
        """Add workers and servers step by step. The first candidate is to stop."""
        while steps := state.legal_steps()[: WINDOW - 1]:
            if not (chosen := self.choose(Choice("size", state.describe(steps), state.view))):
                return
            state.take(*steps[chosen - 1])


def as_rows(rows: Sequence[Sequence[float]]) -> Floats:
    return np.array(rows, dtype=np.float32)
