"""`clean`."""

from collections.abc import Iterable
from itertools import islice

from mlsched.cli.parser import Parser, checked
from mlsched.cli.terminal import print_json, print_table, say
from mlsched.client.session import Session
from mlsched.errors import MlschedError
from mlsched.model import values, wording
from mlsched.model.events import MOST_FOLDERS
from mlsched.model.node import NodeState
from mlsched.store import job_folders
from mlsched.store.job_folders import Folder


def _spent(session: Session, folders: Iterable[Folder], before: float) -> list[Folder]:
    """The jobs are read after their folders, so one that is not listed has left the history."""
    folders, ended = list(folders), dict[str, float]()
    for job in session.jobs(everything=True):
        ended[job.folder] = max(ended.get(job.folder, 0), job.finished_at or float("inf"))
    return [each for each in folders if ended.get(each.job, each.changed_at) <= before]


def clean(parser: Parser) -> int:
    parser.add_argument(
        "--older-than",
        type=checked(values.seconds),
        default=0,
        metavar="DURATION",
        help="only of jobs that ended this long ago",
    )
    parser.add_argument("--dry-run", action="store_true", help="show what would go, and its size")
    arguments = parser.read()
    cluster = (session := Session(arguments.url)).overview()
    if not cluster.scheduler_running:
        raise MlschedError("the scheduler is not running, so no node can be asked")
    up = {n.spec.storage: name for name, n in cluster.nodes.items() if n.state is NodeState.UP}
    found: list[tuple[str, Folder]] = []
    for node in up.values():
        listed = job_folders.ask(session.connection, session.user, node)
        spent = _spent(session, listed, cluster.now - arguments.older_than)
        names = iter(() if arguments.dry_run else dict.fromkeys(each.job for each in spent))
        spent = spent if arguments.dry_run else []
        while some := list(islice(names, MOST_FOLDERS)):
            spent += job_folders.ask(session.connection, session.user, node, some)
        found += ((node, each) for each in spent)
    _show(found, arguments.dry_run, arguments.json)
    if away := [name for name, node in cluster.nodes.items() if node.spec.storage not in up]:
        say(f"not looked at, as they are not up: {', '.join(away)}")
    return int(any(each.error for _, each in found))


def _show(found: list[tuple[str, Folder]], is_dry: bool, as_json: bool) -> None:
    rows = [
        {"id": f.job, "node": node, "path": f.path, "mib": -(-f.size_bytes >> 20), "error": f.error}
        for node, f in found
    ]
    if as_json:
        print_json(rows)
    elif rows:
        sizes = (wording.size(-(-f.size_bytes >> 20)) for _, f in found)
        cells = (
            (f.job, node, size, f.error or f.path)
            for (node, f), size in zip(found, sizes, strict=True)
        )
        print_table(("JOB", "NODE", "SIZE", "FOLDER"), cells)
    gone = [each.size_bytes for _, each in found if not each.error]
    done = "would delete" if is_dry else "deleted"
    say(f"{done} {wording.count(len(gone), 'folder')}, with {wording.size(sum(gone) >> 20)}")
