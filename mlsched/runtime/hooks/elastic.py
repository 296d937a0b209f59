"""Keeping a trainer's steps the same while the scheduler changes the number of its workers.

The script's batches are those of the job's smallest size. More ranks share them: first the batches
that a step accumulates, and then the samples of each batch. The scheduler is told which numbers of
workers allow that, and gives the job no others.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from .. import reporting
from ..startup import GROUP_VARIABLE, RANGE_VARIABLE
from ..step_folders import job_folder
from . import randomness
from .groups import Group
from .safety import say

#: Lists the samples that one rank takes in a step, as the script asked at the smallest size.
_REFERENCE = "step-sizes.json"
_PROBED_SAMPLES = 8


class Step(NamedTuple):
    """What the script asks of each rank in one step."""

    batch: int
    accumulation: int
    #: Whether the trainer can be told to accumulate fewer batches.
    may_accumulate_less: bool = False
    #: The fewest samples into which a batch can be split, and why not fewer.
    least_part: int = 1
    problem: str = ""


class Split(NamedTuple):
    #: So many batches are worked on at once, each by so many ranks.
    batches: int
    parts: int


def worker_range() -> range | None:
    """The numbers of workers that the job's owner allows, if there are several."""
    low, _, high = os.environ.get(RANGE_VARIABLE, "").partition(":")
    return range(int(low), int(high) + 1) if high else None


def workers() -> int:
    return int(os.environ.get(GROUP_VARIABLE, 1))


def _split(step: Step, least_ranks: int, ranks: int) -> Split | None:
    in_a_step = least_ranks * (step.accumulation if step.may_accumulate_less else 1)
    batches = math.gcd(ranks, in_a_step)
    parts = ranks // batches
    is_whole = parts == 1 or not (step.batch % parts or step.batch // parts < step.least_part)
    is_steady = step.may_accumulate_less or batches == least_ranks
    return Split(batches, parts) if is_whole and is_steady else None


def settle(group: Group, describe: Callable[[], Step | str], is_over: bool = False) -> Split | None:
    """Agree on how to share the batches; None if the script's own way is right at this size.

    `describe` gives the step, or why the trainer cannot be resized at all. At a size that would
    change the training, this waits for the scheduler to stop the job.
    """
    if (
        (span := worker_range()) is None
        or group.size % workers()
        or not group.can_confer
        or is_over
    ):
        return None
    state = randomness.capture()
    try:
        step = describe()
    except Exception as error:
        step = f"its batches could not be examined ({error!r})"
    randomness.restore(state)
    step, each, present = group.share(step), group.size // workers(), workers()
    splits: dict[int, Split | None] = {span[0]: None}
    if isinstance(step, Step):
        samples = step.batch * step.accumulation
        known = group.share(
            _reference(samples if present == span[0] else 0) if group.is_first else []
        )
        if samples in known:
            splits = {n: s for n in span if (s := _split(step, span[0] * each, n * each))}
        elif samples * present / span[0] in known:  # the script divides its batch by itself
            return None
    if group.is_first:
        _tell(step, span, list(splits))
    if present not in splits:
        _await_resize()
    return splits[present] if len(splits) > 1 and group.size > 1 else None


def _reference(samples: int) -> list[int]:
    """The sizes of step that are on record, once this one has been added unless it is 0."""
    path = (job_folder() or Path()) / _REFERENCE
    known: list[int] = []
    with contextlib.suppress(OSError, ValueError):
        known = json.loads(path.read_bytes())
    if samples and samples not in known:
        known.append(samples)
        with contextlib.suppress(OSError):
            path.write_text(json.dumps(known))
    return known


def _tell(step: Step | str, span: range, counts: list[int]) -> None:
    reporting.limit_workers(counts)
    if workers() not in counts:
        say(f"starting again with {span[0]} of its workers, the size that sets the batch")
    elif len(counts) < len(span):
        why = step if isinstance(step, str) else step.problem
        why = why or "other numbers do not divide its batch"
        say(f"this training keeps to {', '.join(map(str, counts))} of its workers, as {why}")


def _await_resize() -> None:
    reporting.listen()
    while not reporting.read_control("stop"):
        time.sleep(0.05)
    reporting.acknowledge()
    raise SystemExit(0)


def examine(step: Step, model: Any, loader: Any, whole_loss: Callable[[list[Any]], float]) -> Step:
    """Find by trial how finely a batch can be split without changing its loss.

    `whole_loss` gives the loss of a step that is made of these batches, with dropout off.
    """
    torch, whole = sys.modules["torch"], step._replace(least_part=step.batch)
    norm, synced = torch.nn.modules.batchnorm._BatchNorm, torch.nn.SyncBatchNorm
    if any(
        isinstance(m, norm) and m.training and not isinstance(m, synced) for m in model.modules()
    ):
        return whole._replace(problem="batch normalisation depends on how a batch is split")
    data = loader.dataset
    count = min(step.batch, len(data), _PROBED_SAMPLES) // 2 * 2
    samples = [data[index * len(data) // count] for index in range(count)]
    is_coarse = any(each.dtype in (torch.float16, torch.bfloat16) for each in model.parameters())
    for size in (size for size in (1, 2) if size < count):
        parts = [samples[start : start + size] for start in range(0, count, size)]
        with contextlib.suppress(Exception), torch.no_grad():
            together = whole_loss([loader.collate_fn(samples)])
            apart = whole_loss([loader.collate_fn(part) for part in parts])
            if math.isclose(together, apart, rel_tol=1e-2 if is_coarse else 2e-4):
                return step._replace(least_part=size)
    return whole._replace(
        problem="its loss did not show itself to be a mean over samples" * bool(count)
    )


def deal(batches: Iterable[Sequence[int]], split: Split, rank: int) -> Iterator[Sequence[int]]:
    """This rank's share. An odd last batch goes whole to each of its ranks, to keep its weight."""
    remaining = iter(batches)
    while together := list(islice(remaining, split.batches)):
        batch = together[rank // split.parts % len(together)]
        yield batch if len(batch) % split.parts else batch[rank % split.parts :: split.parts]
