"""What is known of a kind of device: a calibration, or only its data sheet."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from mlsched.errors import BadInput
from mlsched.local.home import Home
from mlsched.model import values, wording
from mlsched.serving.estimating.regression import Regressor
from mlsched.serving.latency import Profile
from mlsched.serving.packing import is_called, is_core

FORMAT = 1
_MAX_BYTES = 16 << 20


class Device(Struct, frozen=True):
    name: str
    #: Peak FP32 speed and memory bandwidth.
    tflops: float
    bandwidth_gb_s: float
    memory_mib: float
    #: By operator family. Empty if the device was never calibrated.
    regressors: dict[str, Regressor] = {}
    #: Seconds to read a byte of weights, by how many bytes compete for the caches.
    reading: Profile | None = None
    format: int = FORMAT


class Overheads(NamedTuple):
    #: Added to each operator's time in a roofline estimate.
    launch_seconds: float
    #: The memory of an engine without a model.
    process_mib: float


#: Assumed values, not measurements.
CORE, GPU = Overheads(5e-6, 200), Overheads(10e-6, 500)
#: (TFLOPS, GB/s, GiB) from NVIDIA's data sheets, without tensor cores. `cpu` is a guess.
_SHEETS = {
    "cpu": (0.06, 12, 4),
    "t4": (8.1, 320, 16),
    "v100": (14, 900, 16),
    "a10": (31.2, 600, 24),
    "a10g": (31.2, 600, 24),
    "a100": (19.5, 1555, 40),
    "l4": (30.3, 300, 24),
    "l40s": (91.6, 864, 48),
    "h100": (51, 2000, 80),
    "3090": (35.6, 936, 24),
    "4090": (82.6, 1008, 24),
}


def folder() -> Path:
    return Home.find().path / "devices"


def path_of(name: str) -> Path:
    return folder() / f"{re.sub(r'[^a-z0-9]+', '-', name.lower()).strip('-')}.json"


def _read(path: Path) -> Device:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES).removeprefix(b"\xef\xbb\xbf")
        if (device := msgspec.json.decode(content, type=Device)).format > FORMAT:
            raise ValueError("it is from a later version")
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise BadInput(f"cannot use {path}: {error}; run `mlsched calibrate` again") from None
    return device


def _calibrated(name: str) -> Device | None:
    alike = (path for path in sorted(folder().glob("*.json")) if is_called(path.stem, name))
    paths = [path_of(name), *alike, *([path_of("cpu")] if is_core(name) else ())]
    return next((_read(path) for path in paths if path.is_file()), None)


def _sheet(name: str) -> dict[str, float]:
    otherwise = "cpu" if is_core(name) else None
    if not (known := next((key for key in _SHEETS if is_called(name, key)), otherwise)):
        return {}
    tflops, bandwidth, memory_gib = _SHEETS[known]
    return {"tflops": tflops, "bandwidth_gb_s": bandwidth, "memory": memory_gib * 1024}


def find(name: str, figures: Mapping[str, float]) -> Device:
    """Look a device up: its calibration first, then a plan file's figures, then a data sheet."""
    if device := _calibrated(name):
        return replace(device, name=name, memory_mib=figures.get("memory", device.memory_mib))
    if len(given := _sheet(name) | dict(figures)) < 3:
        names = {*_SHEETS, *(path.stem for path in folder().glob("*.json"))}
        raise BadInput(
            f"nothing is known of the device {wording.excerpt(name)}: calibrate it, give its "
            f"tflops, bandwidth_gb_s and memory in a plan file, or {values.suggest(name, names)}"
        )
    return Device(name, given["tflops"], given["bandwidth_gb_s"], given["memory"])
