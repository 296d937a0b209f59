"""A checkpoint of Keras: its own file of weights, and the state that that leaves out."""

from __future__ import annotations

import pickle
from pathlib import Path
from typing import Any

import keras

_WEIGHTS, _STATE = "model.weights.h5", "state.pickle"
#: Without these, a resumed ModelCheckpoint would write a worse model over the best one.
_OF_CALLBACKS = ("best", "best_epoch", "best_weights", "wait", "cooldown_counter")


def _seeds(model: Any) -> list[Any]:
    known = {id(each) for each in (*model.weights, *model.metrics_variables)}
    return [each for each in model.variables if id(each) not in known]


def _values(variables: list[Any]) -> list[Any]:
    return [keras.ops.convert_to_numpy(each) for each in variables]


def _assign(variables: list[Any], values: list[Any]) -> None:
    if [tuple(each.shape) for each in variables] == [each.shape for each in values]:
        for index, variable in enumerate(variables):
            variable.assign(values[index])


def save(folder: Path, model: Any, callbacks: list[Any], state: dict[str, Any]) -> None:
    model.save_weights(str(folder / _WEIGHTS))
    own = [{n: v for n, v in vars(each).items() if n in _OF_CALLBACKS} for each in callbacks]
    variables = {"seeds": _values(_seeds(model)), "metrics": _values(model.metrics_variables)}
    (folder / _STATE).write_bytes(pickle.dumps({**state, **variables, "callbacks": own}))


def load(folder: Path, model: Any, callbacks: list[Any]) -> dict[str, Any]:
    state: dict[str, Any] = pickle.loads((folder / _STATE).read_bytes())
    model.load_weights(str(folder / _WEIGHTS))
    _assign(_seeds(model), state["seeds"])
    if len(callbacks) == len(state["callbacks"]):
        for index, callback in enumerate(callbacks):
            vars(callback).update(state["callbacks"][index])
    return state


def restore_metrics(model: Any, state: dict[str, Any]) -> None:
    """Restore the running means of an epoch that is resumed midway."""
    _assign(model.metrics_variables, state["metrics"])
