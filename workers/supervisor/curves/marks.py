"""The keys with which a stored point carries metadata beside its values."""

from enum import IntEnum

Values = dict[str, float]

#: The point's step is only a count of reports.
COUNTED = "_counted"
#: Which run of training the point belongs to, counted from 0 in each attempt.
SEGMENT = "_segment"
#: On the first point of a segment: what came before was no part of the training.
DISCARDS = "_discards"
#: The step at which the segment will end.
TOTAL = "_total"
#: The script has gone back to a checkpoint, and has given this step before.
REDONE = "_redone"
DOUBT = "_doubt"
#: The latest learning rate, and a trainer's word that no schedule will lower it.
RATE, FIXED_RATE = "_rate", "_fixed_rate"
#: Set by a trainer's hook: its pid (stored only with a point that has no value), that a run begins,
#: and that the job has resumed its earlier work.
HOOK, BEGINS, RESUMED = "_hook", "_begins", "_resumed"

MARKS = (COUNTED, SEGMENT, DISCARDS, TOTAL, REDONE, DOUBT, RATE, FIXED_RATE, HOOK, BEGINS, RESUMED)
NOT_VALUES = frozenset(("step", "epoch", "time", *MARKS))


class DoubtCode(IntEnum):
    """Why the curve may not mean what it seems to. The numbers are stored."""

    SEVERAL_RUNS = 1
    LR_SEARCH = 2
    SEVERAL_SERIES = 3
