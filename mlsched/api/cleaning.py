"""Deleting the folders that a user's finished jobs have left on the nodes."""

from collections.abc import Iterable
from itertools import islice

from mlsched.api.session import Session
from mlsched.errors import MlschedError
from mlsched.model.events import MOST_FOLDERS
from mlsched.model.node import Folder, NodeState
from mlsched.store import job_folders


def _spent(session: Session, folders: Iterable[Folder], before: float) -> list[Folder]:
    """Keep the folders whose jobs ended by `before`. For a forgotten job, use the mtime."""
    folders, ended = list(folders), dict[str, float]()
    for job in session.jobs(everything=True):
        ended[job.folder] = max(ended.get(job.folder, 0), job.finished_at or float("inf"))
    return [each for each in folders if ended.get(each.job, each.changed_at) <= before]


def clean(
    session: Session, older_than_seconds: float, dry_run: bool
) -> tuple[list[tuple[str, Folder]], list[str]]:
    """Delete old folders. Returns each with its node, and the nodes that could not be asked."""
    if not (cluster := session.overview()).scheduler_running:
        raise MlschedError("the scheduler is not running, so no node can be asked")
    up = {n.spec.storage: name for name, n in cluster.nodes.items() if n.state is NodeState.UP}
    found: list[tuple[str, Folder]] = []
    for node in up.values():
        listed = job_folders.ask(session.connection, session.user, node)
        spent = _spent(session, listed, cluster.now - older_than_seconds)
        names = iter(() if dry_run else dict.fromkeys(each.job for each in spent))
        spent = spent if dry_run else []
        while some := list(islice(names, MOST_FOLDERS)):
            spent += job_folders.ask(session.connection, session.user, node, some)
        found += ((node, each) for each in spent)
    return found, [name for name, node in cluster.nodes.items() if node.spec.storage not in up]
