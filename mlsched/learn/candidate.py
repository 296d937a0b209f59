"""The result of a retraining job. Jobs cannot reach Redis, so it is printed as the last line."""

from msgspec import Struct

from mlsched.model.wording import duration

MARK = "mlsched-candidate: "
#: The files that the job is given.
HISTORY, MODEL = "history.csv", "incumbent.safetensors"
FEWEST_JOBS = 40
#: A candidate must cut the mean JCT by this share, or noise alone would change policies.
MARGIN = 0.02


class Candidate(Struct, frozen=True):
    policy: str
    weights: bytes
    #: The candidate's and the incumbent's results on the latest jobs, held out from training.
    avg_jct: float
    deadline_ratio: float | None
    incumbent_avg_jct: float
    incumbent_deadline_ratio: float | None

    @property
    def wins(self) -> bool:
        needs_exact_timers = (self.deadline_ratio or 0) >= (self.incumbent_deadline_ratio or 0)
        return needs_exact_timers and self.avg_jct < (1 - MARGIN) * self.incumbent_avg_jct

    @property
    def verdict(self) -> str:
        figures = f"mean JCT {duration(self.avg_jct)} against {duration(self.incumbent_avg_jct)}"
        if self.deadline_ratio is not None and self.incumbent_deadline_ratio is not None:
            figures += (
                f", {self.deadline_ratio:.0%} on time against {self.incumbent_deadline_ratio:.0%}"
            )
        return f"the candidate {'won' if self.wins else 'did not win'} on held-out jobs: {figures}"
