"""The systemd units of a head and of a node."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from mlsched.errors import BadInput, MlschedError
from mlsched.local.home import Home, sync_folder, write_private

HEAD, NODE = "mlsched", "mlsched-node"
#: The installing shell's variables that the daemons need.
_KEPT = re.compile(r"PATH|LD_LIBRARY_PATH|LANG|CUDA_VISIBLE_DEVICES|(?i:(https?|no)_proxy)")
_UNIT = """\
# Written by `mlsched install`, which replaces it. Make changes with `systemctl edit {name}`.
[Unit]
Description={description}
After=network-online.target remote-fs.target
Wants=network-online.target
StartLimitIntervalSec=0

[Service]
Environment={home}
EnvironmentFile={variables}
ExecStart={command}
SyslogIdentifier={name}
Restart={restart}
RestartSec=2
# Jobs have a scope of their own, but they must survive even where it could not be made.
KillMode=process
OOMPolicy=continue
TasksMax=infinity
# InfiniBand locks its buffers in memory.
LimitMEMLOCK=infinity

[Install]
WantedBy=multi-user.target
"""
_LOGIND = """\
# Written by `mlsched install`. Otherwise logging out deletes the shared memory of one's jobs.
[Login]
RemoveIPC=no
"""


def has_systemd() -> bool:
    return os.path.isdir("/run/systemd/system")


def require() -> None:
    if not has_systemd():
        raise BadInput("this machine does not run systemd; use `mlsched up` or `mlsched node`")
    if os.geteuid():
        raise BadInput("only root can install a unit; repeat the command with sudo")


def _systemctl(*arguments: str) -> str:
    done = subprocess.run(["systemctl", *arguments], capture_output=True, text=True)
    if done.returncode:
        raise MlschedError(f"`systemctl {shlex.join(arguments)}` failed: {done.stderr.strip()}")
    return done.stdout.strip()


def show(name: str, field: str) -> str:
    return _systemctl("show", "--value", f"--property={field}", name)


def home_of(name: str) -> Home:
    """Unless MLSCHED_HOME says otherwise, an installed unit keeps its home, and so its jobs."""
    earlier = dict(word.partition("=")[::2] for word in shlex.split(show(name, "Environment")))
    kept = None if os.environ.get("MLSCHED_HOME") else earlier.get("MLSCHED_HOME")
    return Home(Path(kept)) if kept else Home.find()


def _variables_file(name: str) -> Path:
    return Path(f"/etc/{name}.env")


def earlier_url(name: str) -> str | None:
    path = _variables_file(name)
    words = shlex.split(path.read_text(), comments=True) if path.exists() else []
    return dict(word.partition("=")[::2] for word in words).get("MLSCHED_URL")


def _quoted(word: str) -> str:
    escaped = re.sub(r'["\\\x00-\x1f]', lambda found: f"\\x{ord(found[0]):02x}", word)
    return word if re.fullmatch(r"[\w/.:=,@+-]+", word) else f'"{escaped.replace("%", "%%")}"'


def unit_text(name: str, home: Home, arguments: Sequence[str]) -> str:
    command = [sys.executable, "-P", "-m", "mlsched", *(w.replace("$", "$$") for w in arguments)]
    return _UNIT.format(
        name=name,
        description=name.replace("-", " "),
        home=_quoted(f"MLSCHED_HOME={home.path}"),
        variables=_variables_file(name),
        command=" ".join(map(_quoted, command)),
        restart="on-failure" if name == HEAD else "always",  # `mlsched down` is no failure
    )


def _variables_text(variables: Mapping[str, str]) -> str:
    escaped = {name: re.sub(r'["\\`$]', r"\\\g<0>", value) for name, value in variables.items()}
    return "".join(f'{name}="{value}"\n' for name, value in escaped.items())


def install(name: str, home: Home, arguments: Sequence[str], url: str | None) -> Path:
    """Write the unit and enable it, and leave it stopped. Running jobs carry on."""
    variables = {key: value for key, value in os.environ.items() if _KEPT.fullmatch(key)}
    variables |= {"MLSCHED_URL": url} if url else {}
    write_private(_variables_file(name), _variables_text(variables))
    unit = Path(f"/etc/systemd/system/{name}.service")
    logind = Path("/etc/systemd/logind.conf.d/mlsched.conf")
    logind.parent.mkdir(exist_ok=True)
    for path, text in ((unit, unit_text(name, home, arguments)), (logind, _LOGIND)):
        write_private(path, text)
        path.chmod(0o644)
    if show("systemd-logind", "ActiveState") == "active":  # a restart would end desktop sessions
        _systemctl("kill", "--signal=HUP", "systemd-logind")
    _systemctl("enable", name)
    _systemctl("stop", name)
    sync_folder(unit.with_name("multi-user.target.wants"))
    return unit


def start(name: str) -> str:
    """Start the unit, and return the id of this run of it."""
    _systemctl("start", name)
    return show(name, "InvocationID")


def check_running(name: str, run: str) -> None:
    """Raise the last words of this run of the unit, if it has ended."""
    if show(name, "InvocationID") != run or show(name, "ActiveState") != "active":
        _systemctl("disable", "--now", name)
        read = ["journalctl", "--output=cat", "--lines=1", f"_SYSTEMD_INVOCATION_ID={run}"]
        said = subprocess.run(read, capture_output=True, text=True).stdout.strip()
        raise MlschedError(
            f"{name}.service did not start, and is disabled: {said.removeprefix('mlsched: ')} "
            f"(see `journalctl -u {name}`)"
        )
