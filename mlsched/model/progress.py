"""What a job's reports have said so far."""

from enum import StrEnum

from msgspec import Struct, field


class Doubt(StrEnum):
    """Why a curve may not mean what it seems to. No stop rule acts on such a curve."""

    SEVERAL_RUNS = "several_runs"
    LR_SEARCH = "lr_search"
    SEVERAL_SERIES = "several_series"
    PLACEHOLDER = "placeholder"
    DIRECTION = "direction"


class Curve(Struct, omit_defaults=True):
    """A bounded summary of one series: each point is the mean of `stride` finite reports."""

    points: list[float] = []
    stride: int = 1
    pending_sum: float = 0.0
    pending_count: int = 0
    #: The latest finite value of this segment, and the best of all segments.
    last: float | None = None
    best: float | None = None
    #: For how many steps the value has not been finite, and how often the last step repeated.
    non_finite_run: int = 0
    repeats: int = 0
    #: What the script calls it, and the step of its latest value.
    name: str | None = None
    step: float | None = None
    #: The step of the first value in `points`.
    first_step: float | None = None
    #: What the script gives while it has no value, such as `0.0` or `nan`.
    placeholder: str | None = None
    #: Whether the latest value looked like a placeholder.
    is_suspect: bool = False
    is_test: bool = False
    #: The forecast for these points, once a stop rule has asked for it.
    chances: list[float] = []

    @property
    def value(self) -> float | None:
        return float("nan") if self.non_finite_run else self.last


class Schedule(Struct, omit_defaults=True):
    """What the learning rate has done so far."""

    rate: float
    peak: float
    #: The lowest rate since the peak.
    lowest: float
    changed_at: float = 0.0
    #: The step from which it has been too low for a further fall to matter.
    low_since: float | None = None
    has_restarted: bool = False
    #: Whether the trainer says that no schedule will lower it.
    is_fixed: bool = False


class Trace(Struct, frozen=True, omit_defaults=True):
    """A run's curve as far as it went, kept for judging other runs. Lower is better."""

    #: Evenly spaced, with the last at `step`.
    points: tuple[float, ...]
    best: float
    step: float
    total: float | None = None
    #: Whether it ran to its end.
    is_complete: bool = False
    #: Which values these are. Only traces of one series can be compared.
    series: str = ""
    #: The step of its learning rate's last change, if it gave a rate.
    rate_changed_at: float | None = None


class Progress(Struct, omit_defaults=True):
    training: Curve = field(default_factory=Curve)
    validation: Curve = field(default_factory=Curve)
    #: Of a job that watches another value, the training loss. Only whether it is finite is kept.
    loss: Curve | None = None
    step: float | None = None
    #: The training run that the curves belong to, such as a fold, and its length if known.
    segment: int = 0
    total_steps: float | None = None
    #: Whether it gives epochs. If not, a total that was read may be that of one epoch.
    has_epochs: bool = False
    #: Up to here the steps are being taken for a second time, and stay out of the fits.
    redone_until: float | None = None
    #: Why the log parser is unsure of these curves.
    doubt: Doubt | None = None
    seconds_per_step: float | None = None
    #: The (step, seconds into the attempt) from which the speed is measured.
    pace_origin: tuple[float, float] | None = None
    #: For the speed model: the (step, seconds) at which the current window began, the iterations at
    #: the smallest batch that a step is worth, and the gradient noise scale in samples.
    mark: tuple[float, float] | None = None
    work_per_step: float | None = None
    noise_scale: float | None = None
    schedule: Schedule | None = None

    @property
    def decisive(self) -> Curve:
        """The curve that stop rules read: validation, where the job reports it."""
        reported = self.validation.last is not None or self.validation.non_finite_run
        return self.validation if reported else self.training

    @property
    def best(self) -> float | None:
        return self.training.best if self.validation.best is None else self.validation.best

    @property
    def broken(self) -> Curve | None:
        """Of the curves whose latest value is not finite, the one that has been so for longest."""
        curves = (self.validation, self.training, self.loss or self.training)
        worst = max(curves, key=lambda curve: curve.non_finite_run)
        return worst if worst.non_finite_run else None

    @property
    def shown(self) -> Curve:
        """The curve to display. An old validation value must not hide that the loss is NaN."""
        return self.broken or self.decisive
