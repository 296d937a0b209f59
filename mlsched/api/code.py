"""Reading back the code that a job froze with `--snapshot`."""

from mlsched.api.session import Session
from mlsched.errors import BadInput
from mlsched.store import private, requests


def snapshot_archive(session: Session, given_id: object) -> bytes:
    session.await_scheduler(session.user)
    job = session.expand(session.require_own(session.load(given_id), "fetch its code"))[0]
    if not job.spec.tree:
        raise BadInput(f"{job.id} has no snapshot; it ran in {job.spec.cwd}")
    tree = (private.whole_spec(session.connection, job) or job.spec).tree
    if not (tree and (archive := requests.read_blob(session.connection, job.user, tree.blob))):
        commit = f"; it was of commit {job.spec.tree.commit}" if job.spec.tree.commit else ""
        raise BadInput(f"the snapshot of {job.id} is no longer stored{commit}")
    return archive
