"""`user add`, `user remove` and `user list`."""

import pwd
import re
from argparse import Namespace
from contextlib import suppress

from mlsched.api import admin
from mlsched.api.session import Session
from mlsched.cli.parser import Parser
from mlsched.cli.terminal import print_json, print_table, say
from mlsched.errors import BadInput
from mlsched.local import control, listening
from mlsched.local.home import Home
from mlsched.local.up_options import UpOptions
from mlsched.model import ids, urls, wording
from mlsched.model.members import Member, Role


def user(parser: Parser) -> None:
    parser.add_argument("action", choices=("add", "remove", "list"), help="what to do")
    parser.add_argument("name", nargs="?", metavar="NAME", help="the user to add or remove")
    parser.add_argument(
        "--role", choices=("user", "node", "admin"), help="the new user's role (default user)"
    )
    parser.add_argument(
        "--account", help="the Unix account that runs the new user's jobs (default: NAME)"
    )
    arguments = parser.read()
    if (arguments.name is None) != (arguments.action == "list"):
        parser.error("`add` and `remove` take a NAME, and `list` takes none")
    if arguments.action != "add" and (arguments.role or arguments.account):
        parser.error("--role and --account go with `add`")
    session = Session(arguments.url)
    if arguments.action != "list":
        session.require_admin(f"mlsched user {arguments.action}")
    {"add": _add, "remove": _remove, "list": _list}[arguments.action](session, arguments)


def _view(name: str, member: Member) -> dict[str, object]:
    return {"name": name, "role": member.role.value, "account": member.account}


def _account(name: str, given: str | None) -> str | None:
    account = given or name
    if not re.fullmatch(r"[\w.@$-]{1,64}", account):
        raise BadInput(f"--account {wording.excerpt(account)}: not the name of a Unix account")
    with suppress(KeyError):
        if pwd.getpwnam(account).pw_uid != 0:
            return account
        if given:
            raise BadInput(f"--account {account}: no job runs as root")
        return None
    say(f"there is no Unix account {account} here; nodes that are root need it")
    return account


def _add(session: Session, arguments: Namespace) -> None:
    name, role = ids.check_name(arguments.name, "user"), Role(arguments.role or "user")
    if role is Role.NODE and arguments.account:
        raise BadInput("--account is for people, not nodes")
    member = Member(role, None if role is Role.NODE else _account(name, arguments.account))
    was_shared = session.overview().roster.shared
    password = admin.add_user(session, name, member)
    url = urls.with_credentials(_address(session), name, password)
    say(f"added {name} as {role}; this is their MLSCHED_URL, and it is shown only once:")
    if arguments.json:
        print_json(_view(name, member) | {"url": url})
    else:
        print(url, flush=True)
    if member.is_person and (name == session.user or admin.has_submitted(session, name)):
        say(
            f"this credential owns all jobs named {name}-N, earlier ones included, and reads "
            "their logs"
        )
    if url.startswith("unix:"):
        say(
            "only this account can open that socket; for others, start with `up --listen HOST:PORT`"
        )
    if member.is_person and not was_shared:
        say("from now on a node runs a job as its owner's account, or takes only its own owner's")


def _address(session: Session) -> str:
    """Return the URL for other users. The admin of a local cluster uses a private socket."""
    home = Home.find()
    is_local = (control.running(home) or {}).get("url") == session.url
    options = UpOptions.load(home) if is_local else None
    return (options and listening.outside_url(home, options)) or session.url


def _remove(session: Session, arguments: Namespace) -> None:
    admin.remove_user(session, arguments.name)
    left = [
        job.id
        for job in session.jobs(False)
        if job.user == arguments.name and not job.state.finished
    ]
    say(
        f"removed {arguments.name}"
        + (f"; these jobs stay until cancelled: {' '.join(left[:20])}" if left else "")
    )
    if arguments.name in session.overview().nodes:
        say(
            f"node {arguments.name} is cut off, and its jobs run on; "
            "stop it, then `mlsched forget` it"
        )
    if arguments.json:
        print_json({"name": arguments.name, "unfinished": left})


def _list(session: Session, arguments: Namespace) -> None:
    views = [_view(name, member) for name, member in session.overview().roster.members.items()]
    if arguments.json:
        print_json(views)
    elif views:
        print_table(("NAME", "ROLE", "ACCOUNT"), (list(view.values()) for view in views))
    else:
        say("no users; add one with `mlsched user add NAME`")
