"""Giving the scheduler an admin's order."""

from mlsched.cli.terminal import say
from mlsched.client.session import Session
from mlsched.local.waiting import scheduler_answers
from mlsched.model.events import AdminEvent
from mlsched.store import requests

_ANSWER_SECONDS = 2


def order(session: Session, event: AdminEvent) -> bool:
    """Whether the scheduler has heard it. If not, the user is told."""
    requests.administer(session.connection, event)
    if not (answered := scheduler_answers(session.connection, _ANSWER_SECONDS)):
        say("the scheduler has not answered; the order is stored, and it will be carried out")
    return answered
