"""One job as it really runs: how far it has come, and what it has to report."""

from mlsched.model.events import Sample
from mlsched.sim.trace import StepTime, TraceJob

#: Times are rounded to microseconds, so that things which are due together happen together.
DIGITS = 6
#: A model counts as usable from this share of the best accuracy that its full run would reach.
USABLE = 0.99


class Execution:
    def __init__(self, traced: TraceJob, ideal: StepTime, reports_often: bool) -> None:
        self.traced = traced
        #: Whether it reports its step as it goes, and not only after each epoch.
        self.reports_often = reports_often
        #: Its latest type of GPU and GPUs per node, when it stopped, and when it had warmed up.
        self.layout: object = None
        self.stopped_at = self.warm_at = 0.0
        #: The step time on the nodes that the job holds, or on ideal ones while it holds none.
        self.step_time = self.ideal = ideal
        self.epoch = 0
        self._fraction = 0.0
        self._slowdown = 1.0
        #: When progress was last counted, or will begin. None while the job is not running.
        self._since: float | None = None
        self._started_at = 0.0
        self._announced = False
        #: Rises with each change of speed, which makes the pending end of an epoch obsolete.
        self.version = 0
        self.unsent: list[Sample] = []
        self.traffic_mb = 0.0
        self.accuracy = self.accuracy_by_deadline = 0.0
        #: When its accuracy first came near the best of its full run, and its work since.
        self.usable_at: float | None = None
        self.flat_seconds = 0.0
        self._usable_accuracy = USABLE * max(traced.work.accuracy, default=0.0)

    @property
    def done(self) -> bool:
        return self.epoch == len(self.step_time.epoch_seconds)

    def start(self, step_time: StepTime, now: float, delay_seconds: float, began: float) -> None:
        """`began` is earlier than `now` for an attempt that was suspended."""
        self.step_time, self._slowdown = step_time, 1.0
        self._started_at = began
        self._since = self.warm_at = now + delay_seconds
        self._announced = False

    def change_step_time(self, step_time: StepTime, now: float) -> None:
        self._advance(now)
        self.step_time = step_time
        self.version += 1

    def report_step(self, now: float) -> None:
        if self.reports_often and self._since is not None and now >= self._since and not self.done:
            self._announce()
            self._advance(now)
            self.unsent.append(self._sample(now))

    def _announce(self) -> None:
        """Queue the report of the first iteration after a start."""
        if not self._announced and self.reports_often and self._since is not None:
            self.unsent.append(self._sample(self._since))
        self._announced = True

    def _sample(
        self, at: float, training: float | None = None, validation: float | None = None
    ) -> Sample:
        step = (self.epoch + self._fraction) * self.traced.work.steps_per_epoch
        seconds, scales = self.step_time.iteration_seconds, self.step_time.noise_scales
        return Sample(
            step,
            at - self._started_at,
            training,
            validation,
            batch=self.step_time.batch,
            iteration_seconds=seconds and seconds * self._slowdown,
            noise_scale=scales[min(self.epoch, len(scales) - 1)] if scales else None,
        )

    def stop(self, now: float) -> None:
        self._advance(now)
        self.step_time, self._since, self.stopped_at = self.ideal, None, now
        self.version += 1

    def lose_work(self) -> None:
        self.epoch, self._fraction = 0, 0.0

    def slow_to(self, slowdown: float, now: float) -> bool:
        """Set the slowdown, and return whether it changed."""
        if slowdown == self._slowdown:
            return False
        self._advance(now)
        self._slowdown = slowdown
        self.version += 1
        return True

    def epoch_end(self) -> float:
        left = (1 - self._fraction) * self.step_time.epoch_seconds[self.epoch] * self._slowdown
        return round((self._since or 0.0) + left, DIGITS)

    def end_epoch(self, now: float, reports: bool) -> None:
        work, epoch, deadline = self.traced.work, self.epoch, self.traced.spec.deadline_at
        self._announce()
        if self.step_time.remote_mb:
            self.traffic_mb += (1 - self._fraction) * sum(self.step_time.remote_mb) / 2
        self.epoch, self._fraction, self._since = epoch + 1, 0.0, now
        if work.accuracy:
            self.accuracy = work.accuracy[epoch]
            if self.usable_at is not None:
                self.flat_seconds += self.step_time.epoch_seconds[epoch]
            elif self.accuracy >= self._usable_accuracy:
                self.usable_at = now
            if deadline is None or now <= deadline:
                self.accuracy_by_deadline = max(self.accuracy_by_deadline, self.accuracy)
        if reports and work.steps_per_epoch:
            series = (each[epoch] if each else None for each in (work.training, work.validation))
            self.unsent.append(self._sample(now, *series))

    def share_done(self, now: float) -> float:
        return 1 - self.remaining_seconds(now) / (sum(self.step_time.epoch_seconds) or 1.0)

    def remaining_seconds(self, now: float) -> float:
        """The true time left, which real policies must not see."""
        seconds = self.step_time.epoch_seconds
        left = sum(seconds[self.epoch :]) - self._fraction * seconds[self.epoch]
        if self._since is not None and now > self._since:
            left -= (now - self._since) / self._slowdown
        return round(left, DIGITS)

    def _advance(self, now: float) -> None:
        if self._since is None or now <= self._since or self.done:
            return
        self._announce()
        seconds = self.step_time.epoch_seconds[self.epoch] * self._slowdown
        gained = min(1 - self._fraction, (now - self._since) / seconds) if seconds else 0.0
        self._fraction += gained
        self.traffic_mb += gained * sum(self.step_time.remote_mb) / 2
        self._since = now
