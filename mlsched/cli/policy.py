"""`policy list` and `policy use`."""

from contextlib import suppress

from mlsched.cli.parser import Parser
from mlsched.cli.terminal import print_json, print_table, say
from mlsched.client.session import Session
from mlsched.errors import MlschedError, Unreachable
from mlsched.local.control import wait_until
from mlsched.local.home import given_url
from mlsched.model import events
from mlsched.policies import POLICIES, known_name
from mlsched.store import requests


def policy(parser: Parser) -> None:
    parser.add_argument("action", choices=("list", "use"))
    parser.add_argument("name", nargs="?", metavar="NAME")
    arguments = parser.read()
    if (arguments.name is None) != (arguments.action == "list"):
        parser.error("`use` takes a NAME, and `list` takes none")
    if arguments.name is None:
        _list(arguments.url, arguments.json)
    else:
        _use(known_name(arguments.name, POLICIES, "policy"), arguments.url, arguments.json)


def _list(url: str | None, as_json: bool) -> None:
    current = None
    with suppress(*(() if given_url(url) else (Unreachable,))):  # the list needs no cluster
        current = Session(url).overview().settings.policy
    views = [
        {
            "name": name,
            "active": name == current,
            "placement": kind.default_placement,
            "summary": kind.summary,
        }
        for name, kind in POLICIES.items()
    ]
    if as_json:
        print_json(views)
    else:
        rows = [
            ("*" if v["active"] else "", v["name"], v["placement"], v["summary"]) for v in views
        ]
        print_table(("", "POLICY", "PLACEMENT", "ORDER"), rows)


def _use(name: str, url: str | None, as_json: bool) -> None:
    session = Session(url)
    session.require_admin("mlsched policy use")
    requests.administer(session.connection, events.PolicyChosen(name))
    answered = wait_until(lambda: not requests.admin_events_pending(session.connection), 2)
    current = session.overview().settings.policy
    if answered and current != name:
        raise MlschedError(f"the scheduler keeps {current}; `mlsched info` may say why")
    if answered:
        say(f"the policy is now {name}")
    else:
        say("the scheduler has not answered; the order is stored, and it will be carried out")
    if as_json:
        print_json({"policy": current})
