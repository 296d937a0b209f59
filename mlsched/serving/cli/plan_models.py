"""Loading a plan's models to estimate their profiles and find which of them share weights."""

import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager, redirect_stdout
from pathlib import Path

from msgspec.structs import replace

from mlsched.cli.terminal import say
from mlsched.errors import BadInput
from mlsched.serving.catalogue import parse_source
from mlsched.serving.deployment import digest
from mlsched.serving.engine import sources
from mlsched.serving.engine.order import Order
from mlsched.serving.engine.runner import Runner
from mlsched.serving.estimating import devices
from mlsched.serving.estimating.subject import Subject, process_mib, profile
from mlsched.serving.merging import weights
from mlsched.serving.packing import Demand, ProfilePoint
from mlsched.serving.planning.file import PlanFile


@contextmanager
def _naming(demand: Demand) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise BadInput(f"model {demand.name}: {error}") from None


def _estimate(
    subject: Subject, demand: Demand, kinds: list[devices.Device]
) -> tuple[ProfilePoint, ...]:
    if unknown := subject.estimate(1, kinds[0]).unknown:
        say(f"{demand.name} has unknown operators, which widen its error: {', '.join(unknown)}")
    return tuple(point for kind in kinds for point in profile(subject, kind, demand.slo_ms))


def _saving(common_bytes: int, kinds: list[devices.Device]) -> dict[str, float]:
    """A merged replica needs neither the common weights nor a process of its own."""
    mib = common_bytes / 2**20
    return {kind.name: 100 * (mib + process_mib(kind)) / kind.memory_mib for kind in kinds}


def _stamp(demand: Demand, sketch: weights.Sketch) -> int:
    source = parse_source(demand.source)
    saved = 0 if source.kind in ("built-in", "hub") else Path(source.name).stat().st_mtime_ns
    return digest((saved, weights.fingerprint(sketch)))


def examine(file: PlanFile, folder: Path, to_deploy: bool) -> tuple[tuple[Demand, ...], list[str]]:
    """Returns the models with their profiles, and the names of the uncalibrated devices.

    Models are run only if `to_deploy` is set, to check that they can be served.
    """
    is_estimated = any(not demand.profile for demand in file.models)
    kinds = [devices.find(*each) for each in file.figures.items()] if is_estimated else []
    models, sketches, subjects = [], {}, dict[str, Subject]()
    checksums = {}
    with chdir(folder), redirect_stdout(sys.stderr):
        for demand in file.models:
            with _naming(demand):
                is_new = not demand.profile and demand.source not in subjects
                if to_deploy or is_new:
                    model = sources.load(Order(demand.source))
                if is_new:
                    subjects = {demand.source: Subject(model)}  # one at a time, for memory's sake
                points = demand.profile or _estimate(subjects[demand.source], demand, kinds)
                if to_deploy or not demand.profile:
                    sketches[demand.name] = weights.sketch(model)
                if not demand.profile:
                    checksums[demand.name] = weights.checksums(model)
                if to_deploy:
                    demand = replace(demand, stamp=_stamp(demand, sketches[demand.name]))
                    if not (Runner(model).signature.splits or demand.profile):
                        say(f"{demand.name} is planned without batches: its items interact")
                        points = tuple(point for point in points if point.batch == 1)
            models.append(replace(demand, profile=points))
    kin = weights.kin(sketches)
    rooflines = [kind.name for kind in kinds if not kind.regressors]
    for place, demand in enumerate(models):
        family = [own for name, own in checksums.items() if kin[name] == kin.get(demand.name)]
        is_merged = demand.name in checksums and len(family) > 1
        saving = _saving(weights.common_bytes(family), kinds) if is_merged else {}
        models[place] = replace(demand, kin=kin.get(demand.name, ""), merged_saving=saving)
    return tuple(models), rooflines
