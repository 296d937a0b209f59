"""`history export`: writing finished jobs as a trace for `simulate`."""

from pathlib import Path

from mlsched.api.session import Session
from mlsched.cli.files import replacing
from mlsched.cli.parser import Parser
from mlsched.cli.terminal import print_json, say
from mlsched.model import wording
from mlsched.sim.export import write_history


def export(url: str | None, path: Path) -> tuple[int, int]:
    """Write the trace. Returns how many jobs were written, and how many left out."""
    session = Session(url)
    cluster, jobs = session.overview(), session.jobs(everything=True)
    ran = [job for job in jobs if job.finished_at is not None and job.started_at is not None]
    with replacing(path) as file:
        nodes = (node.spec for node in cluster.nodes.values())
        write_history(file, ran, nodes, cluster.settings, session.family)
    return len(ran), len(jobs) - len(ran)


def history(parser: Parser) -> None:
    parser.add_argument("action", choices=("export",), help="write finished jobs as a trace")
    parser.add_argument("file", type=Path, metavar="FILE", help="the CSV file to write")
    arguments = parser.read()
    written, others = export(arguments.url, arguments.file)
    hint = f"; replay with: mlsched simulate {arguments.file}" if written else ""
    say(f"wrote {wording.count(written, 'job')}{hint}")
    if others:
        say(f"left out {wording.count(others, 'job')} with no start or no end")
    if arguments.json:
        print_json({"file": str(arguments.file.absolute()), "jobs": written})
