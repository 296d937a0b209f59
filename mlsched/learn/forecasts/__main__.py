"""Fit one of the stop rules' networks, and for judging it, one more without each real source.

Each member of the ensemble learns from generated curves, and is then tuned on a mixture with real
ones. Copy OUT/all/NETWORK.safetensors into mlsched/scheduling/predict to ship it.
"""

import argparse
import copy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from numpy.random import Generator

from mlsched.learn.forecasts import examples, generated, real
from mlsched.learn.forecasts.examples import Example
from mlsched.learn.forecasts.fitting import Examples, Network, fit
from mlsched.learn.forecasts.generated import Recording

CREDITS = (
    "Fitted on generated curves, and on real ones from Baker et al. 2018 (MIT), TaskSet by Metz et "
    "al. as prepared by Kadra et al. (Apache-2.0), MLCommons AlgoPerf (Apache-2.0) and Luo et al. "
    "2025 (MIT)."
)
_CHUNK = 20_000
#: A source with fewer runs than this counts for less.
_FULL_SOURCE = 500


class Recipe(NamedTuple):
    play: Callable[[Generator, list[Recording]], Iterator[Example]]
    family_sizes: tuple[int, ...]
    fewest_points: int
    #: The weight of each output in the loss, and the share of real examples when tuning.
    emphasis: tuple[float, ...]
    real_share: float
    generated_chunks: int = 30
    real_chunks: int = 3
    members: int = 3
    steps: int = 12_000
    tuning_steps: int = 1500


RECIPES = {
    "runs": Recipe(examples.of_runs, (2, 5, 10, 20), 6, (1, 1, 2, 4, 2, *[1] * 8), 0.3),
    "sweeps": Recipe(
        examples.of_sweeps,
        (3, 6, 12, 20, 32, 32, 48),
        3,
        (6, 0.5, 0.5, 1, 1, 2, 1, 0.5, *[0.2] * 4),
        0.2,
    ),
}


def _examples(recipe: Recipe, tasks: list[real.Task], chunks: int, cache: Path) -> Examples:
    """From these tasks, or with none from generated families. They take long, so they are kept."""
    if not cache.exists():
        draws, parts = np.random.default_rng(0), []
        for _ in range(chunks):
            found: list[Example] = []
            while len(found) < _CHUNK:
                size = int(draws.choice(recipe.family_sizes))
                if tasks:
                    family = real.family(draws, tasks[draws.integers(len(tasks))], size)
                else:
                    family = generated.family(draws, size, recipe.fewest_points)
                found += recipe.play(draws, family)
            parts.append(Examples.of(found))
        safetensors.torch.save_file(Examples.joined(parts)._asdict(), cache)
    return Examples(**safetensors.torch.load_file(cache))


def _save(members: list[Network], path: Path) -> None:
    """Stack the members' tensors, laid out for `inputs @ weight + bias`."""
    stacked = {
        name: torch.stack([member.state_dict()[name] for member in members])
        for name in members[0].state_dict()
    }
    tensors = {
        name: (each.mT if each.ndim == 3 else each[:, None]).half().contiguous().numpy()
        for name, each in stacked.items()
    }
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(safetensors.numpy.save(tensors, {"credits": CREDITS}))


def train(name: str, recipe: Recipe, tasks: list[real.Task], out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    made_up = _examples(recipe, [], recipe.generated_chunks, out / f"{name}-generated.examples")
    sources: dict[str, tuple[Examples, float]] = {}
    for source in dict.fromkeys(task.source for task in tasks):
        own = [task for task in tasks if task.source == source]
        weight = min(1, sum(len(task.runs) for task in own) / _FULL_SOURCE) ** 0.5
        chunks, cache = (
            max(1, round(weight * recipe.real_chunks)),
            out / f"{name}-{source}.examples",
        )
        sources[source] = _examples(recipe, own, chunks, cache), weight
    folds = {"all": sources} | {
        f"without-{left}": {source: each for source, each in sources.items() if source != left}
        for left in sources
    }
    members: dict[str, list[Network]] = {fold: [] for fold in folds}
    for seed in range(recipe.members):
        torch.manual_seed(seed)
        fit(base := Network(made_up), [(made_up, 1)], recipe.emphasis, recipe.steps, 4e-3)
        for fold, kept in folds.items():
            share = recipe.real_share / (sum(weight for _, weight in kept.values()) or 1)
            mixture = [(part, share * weight) for part, weight in kept.values()]
            mixture.append((made_up, 1 - recipe.real_share))
            fit(tuned := copy.deepcopy(base), mixture, recipe.emphasis, recipe.tuning_steps, 1e-3)
            members[fold].append(tuned)
            _save(members[fold], out / fold / f"{name}.safetensors")
        print(f"{name}: {seed + 1} of {recipe.members} members are fitted", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m mlsched.learn.forecasts", description=__doc__)
    parser.add_argument("network", choices=RECIPES, help="`runs` forecasts, and `sweeps` halves")
    parser.add_argument("curves", type=Path, help="a folder of real curves, with its index.csv")
    parser.add_argument("out", type=Path, help="empty it after a change to curves or features")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    name = arguments.network
    train(name, RECIPES[name], real.tasks(arguments.curves), arguments.out)


if __name__ == "__main__":
    main()
