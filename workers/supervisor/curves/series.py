"""Keeping apart the series that a script prints under one name."""

from .line_formats import HELD_OUT, Found
from .marks import Values

#: Another model than the one that is trained.
_VARIANTS = {"ema", "swa", "averaged", "teacher", "shadow", "polyak", "baseline"}
_MOST_LABELS = 16


class Series:
    """A name belongs to the first label that gives it. Others get theirs as a prefix."""

    def __init__(self) -> None:
        #: By name: the label, step and value with which it was last given.
        self._owners: dict[str, tuple[str, object, float]] = {}
        #: For each other label that has given a name along with its owner: when it first did.
        self._rivals: dict[tuple[str, str], object] = {}
        #: Whether two series keep going by one name, and nothing says which is the job's own.
        self.is_ambiguous = False

    def separate(self, values: Values, found: Found, moment: object) -> Values:
        """`moment` is the same for lines that speak of the same state of the model."""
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
