"""`fetch`: unpacking a job's snapshot."""

import io
import os
import time

from mlsched.api.code import snapshot_archive
from mlsched.api.session import Session
from mlsched.cli.parser import Parser
from mlsched.cli.terminal import print_json, say
from mlsched.errors import BadInput, MlschedError
from mlsched.local.snapshot_archive import SnapshotArchive
from mlsched.model import ids


def fetch(parser: Parser) -> None:
    parser.add_argument("id", metavar="ID", help="a job or an array that has a snapshot")
    parser.add_argument("folder", nargs="?", metavar="DIR", help="a new folder (default: the id)")
    arguments = parser.read()
    session = Session(arguments.url)
    job_id = ids.parse_job_id(arguments.id, session.user)
    folder = os.path.abspath(arguments.folder or job_id)
    if os.path.lexists(folder) and (not os.path.isdir(folder) or os.listdir(folder)):
        raise BadInput(f"{folder} exists already; name a new or an empty folder")
    archive = io.BytesIO(snapshot_archive(session, job_id))
    try:
        SnapshotArchive(archive, folder, int(time.time())).unpack()
    except ValueError as error:
        raise MlschedError(str(error)) from None
    if arguments.json:
        print_json({"id": job_id, "folder": folder})
    else:
        say(f"the code of {job_id} is in {folder}")
