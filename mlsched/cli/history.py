"""`history export`."""

from pathlib import Path

from mlsched.cli.files import replacing
from mlsched.cli.parser import Parser
from mlsched.cli.terminal import print_json, say
from mlsched.client.session import Session
from mlsched.model import wording
from mlsched.sim.export import write_history


def history(parser: Parser) -> None:
    parser.add_argument("action", choices=("export",))
    parser.add_argument("file", type=Path, metavar="FILE", help="the CSV file to write")
    arguments = parser.read()
    session = Session(arguments.url)
    cluster, jobs = session.overview(), session.jobs(everything=True)
    ran = [job for job in jobs if job.finished_at is not None and job.started_at is not None]
    with replacing(arguments.file) as file:
        write_history(file, ran, (node.spec for node in cluster.nodes.values()), cluster.settings)
    hint = f"; replay with: mlsched simulate {arguments.file}" if ran else ""
    say(f"wrote {wording.count(len(ran), 'job')}{hint}")
    if others := len(jobs) - len(ran):
        say(f"left out {wording.count(others, 'job')} with no start or no end")
    if arguments.json:
        print_json({"file": str(arguments.file.absolute()), "jobs": len(ran)})
