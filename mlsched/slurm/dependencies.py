"""`--dependency`, as a job's `after` and its conditions."""

import re
from typing import NamedTuple

from msgspec.structs import replace

from mlsched.api.session import Session
from mlsched.model import ids
from mlsched.model.spec import Condition, JobSpec

KINDS: dict[str, Condition | None] = {
    "afterok": None,
    "afterany": "any",
    "afternotok": "failure",
    "after": "start",
    "aftercorr": "same_index",
}


class Dependencies(NamedTuple):
    conditions: dict[str, Condition | None]
    is_any_enough: bool = False
    #: Whether the job waits for its owner's other jobs of the same name.
    singleton: bool = False


def parse(text: str) -> Dependencies:
    conditions: dict[str, Condition | None] = {}
    parts = [part for part in re.split("[,?]", text) if part]
    singleton = "singleton" in map(str.lower, parts)
    if "?" in text and ("," in text or singleton):
        raise ValueError("Job dependency problem: `?` cannot go with `,` or singleton")
    for part in (part for part in parts if part.lower() != "singleton"):
        kind, *job_ids = ("afterany", part) if part[:1].isdigit() else part.split(":")
        if kind.lower() not in KINDS or not all(job_ids or [""]) or re.search(r"[+$]", part):
            raise ValueError(
                f"Job dependency problem: expected {', '.join(KINDS)} with :ID, or singleton; "
                "delays and variables are not supported"
            )
        for job in job_ids:
            # A bare number is a `slurm_id`, and Slurm's name for one job of an array is N_I.
            job = re.sub(r"(?<=\d)_(?=\d+$)", ".", job.removesuffix("_*"))
            name = ids.SLURM_MARK + job if job[:1].isdigit() and "-" not in job else job
            condition = KINDS[kind.lower()]
            if conditions.setdefault(name, condition) != condition:
                raise ValueError(f"Job dependency problem: {job} has two conditions; give one")
    return Dependencies(conditions, "?" in text, singleton)


def after_namesakes(session: Session, spec: JobSpec) -> JobSpec:
    own = sorted(session.select(None, session.user.__eq__), key=lambda job: job.serial)
    namesakes = dict.fromkeys(
        ids.array_of(job.id) for job in own if job.spec.name == spec.name and not job.state.finished
    )
    latest = list(namesakes)[-100:]  # each of them waits for those before it
    spec = session.resolve_after(spec)
    # Where the job waits for one of them already, the stricter condition holds.
    conditions: dict[str, Condition] = {
        job: "any" for job in latest if job not in spec.after or spec.conditions.get(job) == "start"
    }
    after = tuple(dict.fromkeys([*spec.after, *latest]))
    return replace(spec, after=after, conditions=spec.conditions | conditions)
