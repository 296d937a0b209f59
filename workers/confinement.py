"""What a node can enforce, and what it therefore tells each supervisor."""

import fnmatch
import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mlsched.model.assignment import Assignment
from mlsched.model.environment import own_limits
from mlsched.model.ids import attempt_of
from mlsched.model.node import GpuSlot
from mlsched.seams import TaskContext

from .supervisor import mounts
from .supervisor.process_tree import BOOT_ID
from .supervisor.scratch import PREFIX, without_scratch


def may_mount() -> bool:
    """Try it in a thread, whose mounts end with it."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(mounts.enter_own_namespace).exception() is None


def attempt_gpus(task_key: str, assignments: Iterable[Assignment]) -> set[str]:
    """The UUIDs of the GPUs that this task and its peers on the node were given."""
    peers = (each for each in assignments if attempt_of(each.key) == attempt_of(task_key))
    return {uuid for peer in peers for uuid in peer.gpu_uuids}


def other_cards(own: Sequence[GpuSlot], device_files: Mapping[str, Path]) -> list[int] | None:
    """The device numbers of all cards but these. None if one of these has no known file."""
    files = {device_files.get(gpu.uuid) for gpu in own}
    names = fnmatch.filter(os.listdir("/dev"), "nvidia[0-9]*")
    cards = {path: path.stat().st_rdev for path in map(Path("/dev").joinpath, names)}
    if not files <= cards.keys():
        return None
    return sorted(set(cards.values()) - {cards[file] for file in files if file})


def visible_devices(task: TaskContext, is_filtered: bool) -> str:
    """CUDA_VISIBLE_DEVICES. Behind a device filter, CUDA counts only the cards that it can open."""
    cards = sorted({gpu.index for gpu in task.attempt_gpus})
    return ",".join(
        str(cards.index(gpu.index)) if is_filtered and not gpu.is_slice else gpu.cuda_name
        for gpu in task.gpus
    )


def scratch_name(cluster: str, assignment: Assignment) -> str:
    """The same for an attempt's tasks on one machine. Short, as sockets' paths have a limit."""
    words = f"{BOOT_ID} {cluster} {attempt_of(assignment.key)} {assignment.submitted_at}"
    return PREFIX + hashlib.sha256(words.encode()).hexdigest()[:10]


def tmp_parents(inherited: str | None) -> list[str]:
    """Where the task's TMPDIR may go. That of a job which submitted it may soon be gone."""
    own = without_scratch(os.path.normpath(inherited or ""))
    return list(dict.fromkeys([own, "/tmp"])) if os.path.isabs(own) else ["/tmp"]


def resource_limits(submitted: Mapping[str, int]) -> dict[str, tuple[int, int]]:
    """The submitter's soft limits, within the node's hard ones."""

    def size(limit: int) -> int:
        return limit if 0 <= limit < 1 << 63 else 1 << 63

    limits = own_limits()
    for name, soft in submitted.items():
        own, hard = limits[name]
        # InfiniBand needs the node's large limit on locked memory, which no login shell has.
        wanted = max(soft, own, key=size) if name == "memlock" else soft
        limits[name] = min(hard, wanted, key=size), hard
    return limits
