"""Sending a trainer's values in batches, since reading one waits for the GPU."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..reporting import as_numbers, send

_FLUSH_SECONDS = 1.0
#: Every step is reported at first. Later ones are sampled, where they come faster than this.
_EVERY_STEP_UNTIL, _SHORTEST_GAP_SECONDS = 1000, 0.05


def torch_rate(optimizer: Any) -> object:
    """The highest of a torch optimizer's learning rates, if it has any."""
    groups = getattr(optimizer, "param_groups", ())
    return max((each["lr"] for each in groups if each.get("lr") is not None), default=None)


class Reporter:
    def __init__(self, is_first: bool, read_rate: Callable[[], object]) -> None:
        self._is_first, self._read_rate = is_first, read_rate
        self._waiting: list[tuple[int, float, Mapping[str, object], Sequence[object], float]] = []
        self._count = 0
        self._added_at = self._flushed_at = 0.0

    def begin(
        self,
        step: int,
        total_steps: float | None,
        has_resumed: bool,
        is_rate_fixed: bool,
        gives_all: bool = False,
    ) -> None:
        """`gives_all` means that whatever the trainer prints will also be reported."""
        known = total_steps if total_steps and 0 < total_steps < float("inf") else None
        flags = {"_resumed": has_resumed or None, "_fixed_rate": is_rate_fixed or None}
        self.add(step, {"_begins": 2 if gives_all else 1, "_total": known, **flags})
        self.flush()

    @property
    def is_due(self) -> bool:
        is_early = self._count < _EVERY_STEP_UNTIL
        return is_early or time.time() - self._added_at >= _SHORTEST_GAP_SECONDS

    def add(
        self,
        step: int,
        values: Mapping[str, object],
        losses: Sequence[object] = (),
        scale: float = 1,
    ) -> None:
        """The mean of `losses`, times `scale`, is the `loss` unless the values have their own."""
        self._count, self._added_at = self._count + 1, time.time()
        if self._is_first:
            if values or losses:
                values = {**values, "_rate": self._read_rate()}
            self._waiting.append((step, self._added_at, values, losses, scale))
            if self._added_at - self._flushed_at >= _FLUSH_SECONDS:
                self.flush()

    def tick(self, step: int) -> None:
        """Report the step about once a second, for trainers that rarely have a value."""
        if time.time() - self._added_at >= _FLUSH_SECONDS:
            self.add(step, {})

    def flush(self) -> None:
        waiting, self._waiting, self._flushed_at = self._waiting, [], time.time()
        reports, pid = [], os.getpid()
        for step, at, values, losses, scale in waiting:
            numbers = as_numbers(dict(enumerate(losses))).values()  # type: ignore[arg-type]
            mean = {"loss": scale * sum(numbers) / len(numbers)} if numbers else {}
            reports.append({**mean, **as_numbers(values), "step": step, "time": at, "_hook": pid})
        with contextlib.suppress(Exception):
            send(reports)
