"""`exec`: a command, a shell or an SSH server inside a running job."""

import argparse
import os
import signal

from mlsched.api import commands
from mlsched.api.attachment import relay_stdio
from mlsched.api.session import Session
from mlsched.attach import stdio
from mlsched.cli.parser import Parser, checked
from mlsched.cli.terminal import say
from mlsched.errors import BadInput
from mlsched.model import ids, values
from mlsched.model.job import State
from mlsched.spec.validation import parse_command

#: An SSH host's name is a job's id with this.
_SSH_DOMAIN = ".mlsched"
#: It must fit one message of the channel, as JSON.
_MOST_CHARACTERS = 10_000
_SHELL = 'exec "${SHELL:-$(command -v bash || echo sh)}"'
#: The cluster has authenticated the owner, and nobody else can reach this server, so it takes any
#: key. sshd makes a new environment, which the forced command replaces with the job's.
_SSH_SERVER = r"""
first() { for path; do [ -x "$path" ] && echo "$path" && return; done; }
sshd=$(first /usr/sbin/sshd "$(command -v sshd)") ||
  { echo "mlsched: --ssh needs OpenSSH's sshd where the job runs" >&2; exit 127; }
sftp=$(first /usr/lib/openssh/sftp-server /usr/libexec/openssh/sftp-server /usr/lib/ssh/sftp-server)
folder=$(mktemp -d) || exit
trap 'rm -rf "$folder"' EXIT
trap exit HUP TERM
[ "$(id -u)" != 0 ] || mkdir -p /run/sshd
ssh-keygen -q -t ed25519 -N '' -f "$folder/key" </dev/null || exit
(unset TERM SSH_AUTH_SOCK SSH_CLIENT SSH_CONNECTION SSH_ORIGINAL_COMMAND SSH_TTY DISPLAY
 export JOB_FOLDER="$PWD"; export -p) > "$folder/enter"
cat >> "$folder/enter" <<'END'
cd "$JOB_FOLDER"; unset JOB_FOLDER
[ -z "$SSH_ORIGINAL_COMMAND" ] && exec "${SHELL:-sh}"
exec "${SHELL:-sh}" -c "$SSH_ORIGINAL_COMMAND"
END
cat > "$folder/config" <<END
HostKey "$folder/key"
AllowUsers $(id -un)
AuthorizedKeysFile none
AuthorizedKeysCommand /bin/echo %t %k
AuthorizedKeysCommandUser $(id -un)
AuthenticationMethods publickey
PermitRootLogin prohibit-password
PrintMotd no
LogLevel ERROR
ForceCommand /bin/sh '$folder/enter'
Subsystem sftp ${sftp:-sftp-server}
END
"$sshd" -i -e -f "$folder/config"
"""


def _read(parser: Parser) -> tuple[argparse.Namespace, list[str]]:
    parser.usage = f"{parser.prog} [options] ID [-- COMMAND...]"
    add, words = parser.add_argument, parser.arguments
    end = words.index("--") if "--" in words else len(words)
    parser.arguments, command = words[:end], words[end + 1 :]
    add("id", metavar="ID", help="a job of yours")
    rank = checked(values.whole(0, 10**6))
    add("--task", type=rank, default=0, metavar="N", help="the task, by its rank (default 0)")
    text = "give it a terminal (default: if you have one)"
    add("--pty", action=argparse.BooleanOptionalAction, help=text)
    add("--ssh", action="store_true", help="speak SSH, as a ProxyCommand")
    try:
        arguments = parser.read(json=False)
    except BadInput as error:
        if not command and str(error).startswith(("unknown option", "unexpected")):
            raise BadInput(f"{error} (a command goes after --)") from None
        raise
    if arguments.ssh and (command or arguments.pty):
        parser.error("--ssh takes no command and no --pty")
    if command and len(repr(parse_command(command)).encode()) > _MOST_CHARACTERS:
        raise BadInput(f"command: the limit is {_MOST_CHARACTERS} bytes; put it in a script")
    return arguments, command or ["/bin/sh", "-c", _SSH_SERVER if arguments.ssh else _SHELL]


def exec(parser: Parser) -> int:
    arguments, command = _read(parser)
    has_terminal = arguments.pty
    if has_terminal is None:
        has_terminal = os.isatty(0) and os.isatty(1) and not arguments.ssh
    if has_terminal:
        command = [f"TERM={os.environ.get('TERM', 'xterm')}", *command]
    session = Session(arguments.url)
    task = commands.await_task(session, arguments.id.removesuffix(_SSH_DOMAIN), arguments.task, say)
    size = stdio.terminal_size() if has_terminal else None
    status = relay_stdio(commands.start(session, task, command, size), has_terminal)
    if status is None or status == 128 + signal.SIGTERM:
        job = session.load(ids.split_task_key(task.key)[0])
        if status is None or job.state is not State.RUNNING:
            say(f"{job.id} has stopped, and the command with it")
    return 128 + signal.SIGTERM if status is None else status
