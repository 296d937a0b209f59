"""One job as it really runs: how far it has come, and what it has to report."""

from typing import Literal

from mlsched.model.events import Sample
from mlsched.sim.trace import Pace, TraceJob

#: Times are rounded to microseconds, so that things which are due together happen together.
DIGITS = 6


class Execution:
    def __init__(self, traced: TraceJob, ideal: Pace) -> None:
        self.traced = traced
        #: Its pace on the nodes that it holds, and otherwise on the best ones.
        self.pace = self.ideal = ideal
        self.epoch = 0
        self._fraction = 0.0
        self._slowdown = 1.0
        #: From when it has been making progress; None while it holds nothing.
        self._since: float | None = None
        self._started_at = 0.0
        #: Tells the pending end of an epoch from those that a change of pace has outdated.
        self.version = 0
        self.unsent: list[Sample] = []
        self.traffic_mb = 0.0
        self.accuracy = self.accuracy_by_deadline = 0.0

    @property
    def done(self) -> bool:
        return self.epoch == len(self.pace.epoch_seconds)

    def start(self, pace: Pace, now: float, delay_seconds: float) -> None:
        self.pace, self._slowdown = pace, 1.0
        self._started_at, self._since = now, now + delay_seconds

    def stop(self, now: float) -> None:
        self._advance(now)
        self.pace, self._since = self.ideal, None
        self.version += 1

    def slow_to(self, slowdown: float, now: float) -> bool:
        """Whether that is a change."""
        if slowdown == self._slowdown:
            return False
        self._advance(now)
        self._slowdown = slowdown
        self.version += 1
        return True

    def epoch_end(self) -> float:
        left = (1 - self._fraction) * self.pace.epoch_seconds[self.epoch] * self._slowdown
        return round((self._since or 0.0) + left, DIGITS)

    def end_epoch(self, now: float, reports: bool) -> None:
        work, epoch, deadline = self.traced.work, self.epoch, self.traced.spec.deadline_at
        if self.pace.remote_mb:
            self.traffic_mb += (1 - self._fraction) * sum(self.pace.remote_mb) / 2
        self.epoch, self._fraction, self._since = epoch + 1, 0.0, now
        if work.accuracy:
            self.accuracy = work.accuracy[epoch]
            if deadline is None or now <= deadline:
                self.accuracy_by_deadline = max(self.accuracy_by_deadline, self.accuracy)
        if reports and work.steps_per_epoch:
            training: float | Literal["nan"] | None = (
                work.training[epoch] if work.training else None
            )
            validation = work.validation[epoch] if work.validation else None
            step = self.epoch * work.steps_per_epoch
            self.unsent.append(Sample(step, now - self._started_at, training, validation))

    def remaining_seconds(self, now: float) -> float:
        """For oracles only."""
        seconds = self.pace.epoch_seconds
        left = sum(seconds[self.epoch :]) - self._fraction * seconds[self.epoch]
        if self._since is not None and now > self._since:
            left -= (now - self._since) / self._slowdown
        return round(left, DIGITS)

    def _advance(self, now: float) -> None:
        if self._since is None or now <= self._since or self.done:
            return
        seconds = self.pace.epoch_seconds[self.epoch] * self._slowdown
        gained = min(1 - self._fraction, (now - self._since) / seconds) if seconds else 0.0
        self._fraction += gained
        self.traffic_mb += gained * sum(self.pace.remote_mb) / 2
        self._since = now
