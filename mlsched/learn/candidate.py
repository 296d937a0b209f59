"""The result of a retraining job. Jobs cannot reach Redis, so it is printed as the last line."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from msgspec import Struct

from mlsched.model.wording import duration

MARK = "mlsched-candidate: "
#: The files that the job is given.
HISTORY, MODEL = "history.csv", "incumbent.model"
FEWEST_JOBS = 40
#: A candidate must cut the mean JCT by this share, or noise alone would change policies.
MARGIN = 0.02
#: It may lengthen the longest wait by this factor.
_LONGER_WAIT = 1.5


class Score(NamedTuple):
    avg_jct: float
    deadline_ratio: float | None
    max_wait: float = 0.0

    @classmethod
    def of(cls, summary: Mapping[str, Any]) -> Self:
        return cls(*(summary[name] for name in cls._fields))

    def beats(self, other: "Score") -> bool:
        is_as_punctual = (self.deadline_ratio or 0) >= (other.deadline_ratio or 0)
        is_as_fair = self.max_wait <= _LONGER_WAIT * other.max_wait
        return is_as_punctual and is_as_fair and self.avg_jct < (1 - MARGIN) * other.avg_jct


class Candidate(Struct, frozen=True):
    policy: str
    #: The content of its model file.
    weights: bytes
    #: The candidate's and the incumbent's results on the latest jobs, held out from training.
    score: Score
    incumbent_score: Score

    @property
    def wins(self) -> bool:
        return self.score.beats(self.incumbent_score)

    @property
    def verdict(self) -> str:
        new, old = self.score, self.incumbent_score
        figures = f"mean JCT {duration(new.avg_jct)} against {duration(old.avg_jct)}"
        if new.deadline_ratio is not None and old.deadline_ratio is not None:
            figures += f", {new.deadline_ratio:.0%} on time against {old.deadline_ratio:.0%}"
        if new.max_wait > _LONGER_WAIT * old.max_wait:
            figures += f", longest wait {duration(new.max_wait)} against {duration(old.max_wait)}"
        return f"the candidate {'won' if self.wins else 'did not win'} on held-out jobs: {figures}"
