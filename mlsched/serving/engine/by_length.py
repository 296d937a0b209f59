"""Running texts in groups of similar length, so that little work goes into padding."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

#: What a further call of the model costs, as so many tokens of padding.
_CALL_TOKENS = {"cpu": 24, "cuda": 2048}
#: The most tokens in one call, which bounds its memory.
_MOST_TOKENS = 16_384


def groups(lengths: Sequence[int], call_tokens: int) -> Iterator[list[int]]:
    """The indices of the items, in groups that have less padding than a call costs."""
    group: list[int] = []
    padding = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        longest = lengths[group[0]] if group else 0
        padding += max(0, longest - lengths[index])
        if padding > call_tokens or longest * (len(group) + 1) > _MOST_TOKENS:
            yield group
            group, padding = [], 0
        group.append(index)
    yield group


def run(
    network: Callable[[dict[str, Any]], torch.Tensor], padded: Mapping[str, Any], device: str
) -> torch.Tensor:
    """One row of results for each item of a tokenizer's output, in the same order."""
    mask = padded["attention_mask"].bool()
    found = list(groups(mask.sum(1).tolist(), _CALL_TOKENS.get(device.partition(":")[0], 0)))
    results = []
    for rows in found:
        used = mask[rows].any(0)
        part = {
            name: value[rows][:, used] if getattr(value, "shape", ()) == mask.shape else value
            for name, value in padded.items()
        }
        results.append(
            network({n: v.to(device) if torch.is_tensor(v) else v for n, v in part.items()})
        )
    order = torch.tensor([row for rows in found for row in rows])
    return torch.cat(results).cpu()[order.argsort()]
