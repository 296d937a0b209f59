"""Keeping apart the series that a script prints under one name."""

from .line_formats import HELD_OUT, Found
from .marks import Values

#: Labels that name a model other than the one being trained.
_VARIANTS = {"ema", "swa", "averaged", "teacher", "shadow", "polyak", "baseline"}
_MOST_LABELS = 16


class Series:
    """The first label to use a metric's name keeps it. Later labels are added as a prefix."""

    def __init__(self) -> None:
        #: By name: the label, step and value with which it was last given.
        self._owners: dict[str, tuple[str, object, float]] = {}
        #: By name and label: the moment at which that label first competed with the name's owner.
        self._rivals: dict[tuple[str, str], object] = {}
        #: Whether two series keep going by one name, and nothing says which is the job's own.
        self.is_ambiguous = False

    def separate(self, values: Values, found: Found, moment: object) -> Values:
        """Rename values of other series. `moment` identifies the state of the model."""
        if variants := _VARIANTS.intersection(found.label):
            return {f"{min(variants)}_{name}": value for name, value in values.items()}
        separated = {}
        for name, value in values.items():
            is_held_out = name.startswith(HELD_OUT)
            label = "_".join(found.label)[:40] if is_held_out else found.qualifier
            owner, at, given = self._owners.get(name, (label, None, value))
            # A line that sums up an epoch's training has other words than one for a batch.
            differs = label != owner and (is_held_out or (label and owner))
            if differs and ((name, label) in self._rivals or (at == moment and value != given)):
                if len(self._rivals) < _MOST_LABELS:
                    self.is_ambiguous |= self._rivals.setdefault((name, label), moment) != moment
                separated[f"{label or 'other'}_{name}"] = value
            else:
                self._owners[name] = (label, moment, value)
                separated[name] = value
        return separated
