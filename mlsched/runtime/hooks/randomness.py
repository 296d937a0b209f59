"""The state of the random generators that a script has imported, as plain values."""

from __future__ import annotations

import random
import sys
from collections.abc import Sequence
from typing import Any


def capture(generators: Sequence[Any] = ()) -> dict[str, Any]:
    """Return all random state. `generators` are torch's, such as that of a data loader."""
    state: dict[str, Any] = {"python": random.getstate()}
    if numpy := sys.modules.get("numpy"):
        kind, keys, *rest = numpy.random.get_state()
        state["numpy"] = (kind, keys.tolist(), *rest)
    if torch := sys.modules.get("torch"):
        own = [torch.get_rng_state(), *(each.get_state() for each in generators)]
        state["torch"] = [each.numpy().tobytes().hex() for each in own]
        if torch.cuda.is_initialized():
            state["cuda"] = torch.cuda.get_rng_state().numpy().tobytes().hex()
    return state


def restore(state: dict[str, Any], generators: Sequence[Any] = ()) -> None:
    random.setstate(state["python"])
    if (numpy := sys.modules.get("numpy")) and "numpy" in state:
        numpy.random.set_state(state["numpy"])
    if (torch := sys.modules.get("torch")) and "torch" in state:

        def tensor(text: str) -> Any:
            return torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8)

        for generator, text in zip((torch.default_generator, *generators), state["torch"]):  # noqa: B905
            generator.set_state(tensor(text))
        if "cuda" in state and torch.cuda.is_initialized():
            torch.cuda.set_rng_state(tensor(state["cuda"]))
