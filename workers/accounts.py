"""The Unix accounts of a node."""

import os
import pwd
import re
from collections.abc import Mapping
from typing import NamedTuple

#: The variables that `--node-env` passes from root's environment to another account's job.
_HARMLESS = re.compile(
    r"PATH|LD_LIBRARY_PATH|LANG|LC_.*|TZ|CUDA_(HOME|PATH)|VIRTUAL_ENV|CONDA_PREFIX"
)


class Login(NamedTuple):
    ids: tuple[int, int, list[int]]
    variables: dict[str, str]


def own_name() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return f"uid{os.geteuid()}"


def look_up(account: str, node_variables: Mapping[str, str]) -> Login:
    """Return the account's ids and login variables. ValueError if jobs may not run as it."""
    try:
        entry = pwd.getpwnam(account)
    except KeyError:
        raise ValueError(f"there is no Unix account {account}") from None
    if entry.pw_uid == 0:
        raise ValueError(f"the account {account} is root, as which no job runs")
    if os.geteuid() != 0:
        raise ValueError(f"only root can run a job as {account}")
    variables = {name: value for name, value in node_variables.items() if _HARMLESS.fullmatch(name)}
    variables |= {
        "HOME": entry.pw_dir,
        "USER": account,
        "LOGNAME": account,
        "SHELL": entry.pw_shell,
    }
    return Login((entry.pw_uid, entry.pw_gid, os.getgrouplist(account, entry.pw_gid)), variables)
