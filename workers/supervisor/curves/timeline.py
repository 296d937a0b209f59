"""One step and one segment for each point, from counters that wrap, go back and start again."""

from .positions import Position
from .runs import Level

#: A different counter that lasts for this many lines is taken as the run's own.
_ASIDE_LINES = 3


class Timeline:
    def __init__(self, earlier_step: float = 0) -> None:
        #: The step that the previous attempt reached.
        self._earlier_step = earlier_step
        self.segment = 0
        self._clear()

    def _clear(self) -> None:
        self.level = Level()
        #: None until a line has had a step.
        self.step: float | None = None
        self._base = self._furthest = self._gap = 0.0
        self._first = self._last = Position()
        self._form: tuple[str, ...] = ()
        self._epochs: float | None = None
        self._first_epoch: float | None = None
        self._epoch: float | None = None
        #: In steps, once the counter has started again with an epoch.
        self._epoch_length: float | None = None
        self._counts_whole_run = self._has_points = self._went_back = False
        self._asides = 0
        #: How many lines there have been: in all, before this epoch, and in the one before.
        self._lines = self._lines_before = self._lines_an_epoch = 0

    def start_segment(self) -> None:
        if self._has_points:
            self.segment, self._earlier_step = self.segment + 1, 0
            self._clear()

    @property
    def is_redoing(self) -> bool:
        return self._went_back and (self.step or self._epoch or 0) <= self._furthest

    @property
    def total(self) -> float | None:
        last = self._last
        if self.step is None:
            return self._epochs
        if last.total and self._counts_whole_run:
            return last.total
        length = last.total or self._epoch_length
        if length and self._epochs and last.epoch is not None:
            return self._base + length * (self._epochs - int(last.epoch) + 1)
        return None if self._base or last.epoch is not None else last.total

    @property
    def total_lines(self) -> float | None:
        """The last step of a run whose steps only count its lines, under epoch headings."""
        if not (self._epochs and self._epoch is not None and self._lines_an_epoch):
            return None
        to_come = self._lines_an_epoch * (self._epochs - int(self._epoch) + 1)
        return self._earlier_step + self._lines_before + to_come

    def own_step(self, position: Position) -> float:
        """Return the step for a line that does not advance the run, such as a validation."""
        step, named = self.step or 0.0, self._base + (position.step or 0.0)
        is_ours = position.named and position.total in (None, self._last.total)
        return named if is_ours and step < named <= step + 2 * max(self._gap, step) else step

    def advance(
        self, now: Position, form: tuple[str, ...], loss: float | None, is_bar: bool = False
    ) -> None:
        """Take a training line. `form` is the names in it, which tell its line format."""
        is_fresh = self.level.is_fresh(loss)
        if now.epoch is not None and self._epoch is not None and now.epoch < self._epoch:
            if is_fresh or now.epoch <= max(1, self._first_epoch or 0):
                self.start_segment()
            else:
                self._base -= (self._epoch - now.epoch) * (self._epoch_length or 0)
                self._went_back = True
        elif (
            now.step is not None
            and self.step is not None
            and not self._follow(now, form, is_fresh, is_bar)
        ):
            return
        if now.step is not None:
            self._take_step(now, form)
        if now.epoch is not None and self._epoch is not None and int(now.epoch) > int(self._epoch):
            self._lines_an_epoch = self._lines - self._lines_before
            self._lines_before = self._lines
        self._lines += 1
        if now.epoch is not None:
            self._first_epoch = now.epoch if self._first_epoch is None else self._first_epoch
            self._epoch, self._epochs = now.epoch, now.epochs or self._epochs
            self._counts_whole_run |= not now.epoch.is_integer()
        if not self.is_redoing:
            self._furthest, self._went_back = self.step or self._epoch or 0, False
        self._has_points = True
        self.level.add(loss)

    def _take_step(self, now: Position, form: tuple[str, ...]) -> None:
        step = now.step or 0.0
        if self.step is None:
            self._first = now
            if (
                now.total
                and now.epoch
                and now.epoch.is_integer()
                and self._earlier_step >= now.total
            ):
                self._base = (now.epoch - 1) * now.total  # it resumes in a later epoch
        self._gap = max(0.0, step - (self._last.step or 0)) or self._gap
        self._last, self._form, self.step, self._asides = now, form, self._base + step, 0

    def _follow(self, now: Position, form: tuple[str, ...], is_fresh: bool, is_bar: bool) -> bool:
        """Handle a counter that wraps or goes back. False if the line counts something else."""
        last = self._last
        step, before = now.step or 0.0, last.step or 0.0
        if last.epoch is not None and int(now.epoch or 0) > int(last.epoch):
            if step > before:
                self._counts_whole_run = self._epoch_length is None
            elif not self._counts_whole_run or step < before:
                self._wrap(step)
            return True
        has_other_total = bool(now.total and last.total and now.total != last.total)
        if has_other_total or (step < before and form != self._form):
            return self._consider_other(now, is_fresh, is_bar)
        if step == before == now.total and form == self._form and not is_bar:
            self._wrap(step)
        elif step < before:
            first = self._first.step or 0.0
            has_ended = not last.total or before + 2 * self._gap >= last.total
            if is_fresh and (is_bar or step <= first + 1):
                self.start_segment()
            elif is_bar or (abs(step - first) <= 1 and has_ended):
                self._wrap(step)
            else:
                self._went_back = True
        return True

    def _consider_other(self, now: Position, is_fresh: bool, is_bar: bool) -> bool:
        self._asides += 1
        if is_bar and now.epoch is None:
            self._wrap(now.step or 0.0)
        elif now.named and (is_fresh or self._asides >= _ASIDE_LINES):
            self.start_segment()
        else:
            return False
        return True

    def _wrap(self, step: float) -> None:
        self._epoch_length = self._last.total or (self._last.step or 0.0) + (step == 0)
        self._base += self._epoch_length
        self._counts_whole_run = False
