"""Scheduling policies, by name."""

from collections.abc import Collection

from mlsched.errors import BadInput
from mlsched.model import values, wording
from mlsched.policies.auto import Auto
from mlsched.policies.base import BasePolicy
from mlsched.policies.dl2 import Dl2
from mlsched.policies.drf import Drf
from mlsched.policies.fair import Fair
from mlsched.policies.fifo import Fifo
from mlsched.policies.gandiva import Gandiva
from mlsched.policies.graphene import Graphene
from mlsched.policies.hypersched import HyperSched
from mlsched.policies.mlf_h import MlfH
from mlsched.policies.mlf_rl import MlfRl, Mlfs
from mlsched.policies.optimus import Optimus
from mlsched.policies.slaq import Slaq
from mlsched.policies.srtf import Srtf
from mlsched.policies.tetris import Tetris
from mlsched.policies.tiresias import Tiresias

POLICIES: dict[str, type[BasePolicy]] = {
    "auto": Auto,
    "mlf-h": MlfH,
    "mlf-rl": MlfRl,
    "mlfs": Mlfs,
    "dl2": Dl2,
    "fifo": Fifo,
    "fair": Fair,
    "srtf": Srtf,
    "tiresias": Tiresias,
    "gandiva": Gandiva,
    "slaq": Slaq,
    "graphene": Graphene,
    "hypersched": HyperSched,
    "drf": Drf,
    "tetris": Tetris,
    "optimus": Optimus,
}


def known_name(given: str, names: Collection[str], kind: str) -> str:
    if (name := given.strip().lower().replace("_", "-")) not in names:
        raise BadInput(f"unknown {kind} {wording.excerpt(given)}; {values.suggest(name, names)}")
    return name
