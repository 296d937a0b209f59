"""What a gateway asks an engine to load."""

from collections.abc import Sequence
from typing import NamedTuple


class Order(NamedTuple):
    model: str
    #: `cores` for the parent of the engines on cores, or else torch's name for an accelerator.
    device: str = "cpu"
    max_size: int | None = None
    #: Whether another version is answering on the same cores meanwhile.
    gives_way: bool = False
    scale: float | None = None
    task: str = ""
    allows_code: bool = False
    allows_pickles: bool = False
    #: Those to try beside eager torch, on queries of the usual size, or else the example's.
    backends: Sequence[str] = ()
    usual_size: int = 0
    tolerance: float = 0.0
    #: The memory that they may take.
    spare_bytes: int = 0
