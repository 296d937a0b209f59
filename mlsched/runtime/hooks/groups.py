"""The ranks of one training. All of them make the same calls, in the same order."""

from __future__ import annotations

from typing import Any, TypeVar

T = TypeVar("T")


class Group:
    """Collective operations, through torch.distributed if there is more than one rank."""

    def __init__(self, rank: int = 0, size: int = 1, device: Any = None) -> None:
        self.is_first, self.rank, self.size, self._device = rank == 0, rank, size, device

    @property
    def can_confer(self) -> bool:
        if self.size == 1:
            return True
        import torch.distributed as dist

        return dist.is_initialized() and dist.get_world_size() == self.size

    def total(self, own: list[int]) -> list[int]:
        """Each number, summed over the ranks."""
        if self.size == 1:
            return own
        import torch

        numbers = torch.tensor(own, device=self._exchange_device())
        torch.distributed.all_reduce(numbers)
        return list(numbers.tolist())

    def share(self, value: T, source: int = 0) -> T:
        """Broadcast the value of rank `source` to all ranks."""
        if self.size == 1:
            return value
        import torch.distributed as dist

        box = [value]
        dist.broadcast_object_list(box, src=source, device=self._exchange_device())
        return box[0]

    def _exchange_device(self) -> Any:
        import torch

        return torch.device("cpu") if "gloo" in torch.distributed.get_backend() else self._device
