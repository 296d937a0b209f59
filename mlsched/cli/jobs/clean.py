"""`clean`: deleting the folders of finished jobs."""

from mlsched.api import cleaning
from mlsched.api.session import Session
from mlsched.cli.parser import Parser, checked
from mlsched.cli.terminal import print_json, print_table, say
from mlsched.model import values, wording
from mlsched.model.node import Folder


def clean(parser: Parser) -> int:
    parser.add_argument(
        "--older-than",
        type=checked(values.seconds),
        default=0,
        metavar="DURATION",
        help="only clean jobs that ended at least this long ago",
    )
    parser.add_argument("--dry-run", action="store_true", help="only list the folders and sizes")
    arguments = parser.read()
    found, away = cleaning.clean(Session(arguments.url), arguments.older_than, arguments.dry_run)
    _show(found, arguments.dry_run, arguments.json)
    if away:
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
        cells = (
            (f.job, node, wording.size(-(-f.size_bytes >> 20)), f.error or f.path)
            for node, f in found
        )
        print_table(("JOB", "NODE", "SIZE", "FOLDER"), cells)
    gone = [each.size_bytes for _, each in found if not each.error]
    done = "would delete" if is_dry else "deleted"
    say(f"{done} {wording.count(len(gone), 'folder')}, with {wording.size(sum(gone) >> 20)}")
