"""`policy list` and `policy use`. `policy train` is passed on to its own module."""

from contextlib import suppress
from pathlib import Path

from mlsched.api import admin
from mlsched.api.session import Session
from mlsched.cli.parser import Parser, run_command
from mlsched.cli.terminal import UNANSWERED, print_json, print_table, say
from mlsched.errors import MlschedError, Unreachable
from mlsched.local.finding import given_url
from mlsched.model import events
from mlsched.registry import CONTROLLERS, POLICIES, SUBCOMMANDS, known_name
from mlsched.scheduling.policies.base import make_policy
from mlsched.spec.documents import read_model


def policy(parser: Parser) -> None:
    words = parser.arguments
    if "train" in words and not {"list", "use"} & set(words[: (at := words.index("train"))]):
        module, summary = SUBCOMMANDS["policy", "train"]
        run_command(Parser("policy train", summary, words[:at] + words[at + 1 :]), module)
        return None
    parser.add_argument("action", choices=("list", "use", "train"), help="see also `train --help`")
    parser.add_argument("name", nargs="?", metavar="NAME", help="the policy to use")
    parser.add_argument("--model", type=Path, metavar="FILE", help="a file from `train`, for `use`")
    arguments = parser.read()
    if arguments.action == "list" and not (arguments.name or arguments.model):
        return _list(arguments.url, arguments.json)
    if arguments.action == "list" or arguments.name is None:
        parser.error("`use` takes a NAME, and `list` takes nothing")
    name = known_name(arguments.name, POLICIES, "policy")
    data = read_model(arguments.model) if arguments.model else b""
    model = make_policy(name, data, str(arguments.model)).model
    return _use(events.PolicyChosen(name, data), model, arguments.url, arguments.json)


def _list(url: str | None, as_json: bool) -> None:
    current = model = None
    with suppress(*(() if given_url(url) else (Unreachable,))):  # the list needs no cluster
        cluster = (session := Session(url)).overview()
        current, model = cluster.settings.policy, cluster.model
        for controller in CONTROLLERS.values():
            for note in controller.policy_notes(session):
                say(note)
    views = [
        {
            "name": name,
            "active": name == current,
            "model": model if name == current else None,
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
        if model:
            say(f"the model in use is {model}")


def _use(chosen: events.PolicyChosen, model: str | None, url: str | None, as_json: bool) -> None:
    session = Session(url)
    session.require_admin("mlsched policy use")
    if not (answered := admin.send(session, chosen)):
        say(UNANSWERED)
    cluster = session.overview()
    current = cluster.settings.policy
    if answered and (current != chosen.name or (chosen.weights and cluster.model != model)):
        raise MlschedError(f"the scheduler keeps {current}; `mlsched info` may say why")
    if answered:
        say(f"the policy is now {current}" + (f", with model {cluster.model}" if model else ""))
    if as_json:
        print_json({"policy": current, "model": cluster.model})
