"""Finding a running service by its name."""

from mlsched.api.session import Session
from mlsched.errors import BadInput, MlschedError, UnknownJob
from mlsched.model import values, wording
from mlsched.model.job import Job, State
from mlsched.serving.service import service_of
from mlsched.serving.views import service_url


def _services(session: Session) -> list[Job]:
    staying = (job for job in session.jobs(False) if job.state is not State.STOPPING)
    return [job for job in staying if _models(job) and not job.state.finished]


def own_service(session: Session, name: str) -> Job | None:
    own = (job for job in _services(session) if job.user == session.user)
    return next((job for job in own if job.spec.name == name), None)


def _models(job: Job) -> list[str]:
    """The model names that a job serves. Empty if it is not a gateway."""
    if not (service := service_of(job.spec)) or not service.has_url:
        return []
    deployment = service.deployment
    return [demand.name for demand in deployment.problem.models] if deployment else [job.spec.name]


def find_service(session: Session, given: str) -> tuple[Job, str, str]:
    """Find a service by id or name, preferring the user's own. Returns (job, URL, model name)."""
    services = _services(session)
    job_id, _, name = given.rpartition("/")
    named = [] if job_id else [job for job in services if name in _models(job)]
    named = [job for job in named if job.user == session.user] or named
    if len(named) > 1:
        ways = (job.id if _models(job) == [name] else f"{job.id}/{name}" for job in named)
        raise BadInput(f"several are called {given}; name one of {', '.join(ways)}")
    try:
        job = named[0] if named else session.load(job_id or given)
    except UnknownJob:
        names = {name for job in services for name in _models(job)}
        hint = values.suggest(given, names) if names else "start one with `mlsched serve`"
        raise BadInput(f"no service {wording.excerpt(given)}; {hint}") from None
    if not (models := _models(job)):
        raise BadInput(f"{job.id} is not a service")
    if (service := service_of(job.spec)) and service.server:
        raise BadInput(f"{job.id} runs a command, whose requests mlsched does not know")
    if name not in models and (job_id or len(models) > 1):
        raise BadInput(f"name one of the models of {job.id}: {', '.join(models)}")
    if not (url := service_url(job, session.overview())):
        raise MlschedError(f"{job.id} does not answer: it is {job.state}")
    return job, url, name if name in models else models[0]
