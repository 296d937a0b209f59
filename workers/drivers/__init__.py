"""Drivers: each turns one kind of task into a command and its environment."""

from mlsched.model.spec import JobSpec
from mlsched.registry import DRIVERS
from mlsched.seams import Driver


def driver_of(spec: JobSpec) -> Driver:
    if spec.driver_name not in DRIVERS:
        raise ValueError(f"there is no driver {spec.driver_name}; upgrade mlsched there")
    return DRIVERS[spec.driver_name]()
