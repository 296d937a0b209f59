"""`salloc`: get an allocation, and run a command on this machine while it lasts."""

import json
import os
import signal
import subprocess
from contextlib import suppress

from mlsched.api.attachment import Attachment, in_background
from mlsched.attach import channel
from mlsched.errors import MlschedError
from mlsched.slurm import allocating, console, submitting, values

#: What holds on the job's first node, and not here.
_OF_NODE = {
    f"SLURM_{name}"
    for name in [
        "PROCID",
        "LOCALID",
        "NODEID",
        "GTIDS",
        "TMPDIR",
        "CPUS_ON_NODE",
        "GPUS_ON_NODE",
        "JOB_GPUS",
    ]
}


def run(arguments: list[str]) -> int:
    if not (read := submitting.read_arguments("salloc", arguments, "[COMMAND [ARGUMENTS...]]")):
        return 0
    given, command = read
    session, options = allocating.connect("salloc"), submitting.options_of("salloc", given)
    kill_with = options.get("kill-command", lambda text: values.signal_number(text or "TERM"))

    def say(message: str) -> None:
        if "quiet" not in options:
            console.say("salloc", message)

    with allocating.allocation(session, "salloc", options, command or ["interactive"]) as job:
        assert job
        attachment = Attachment(session, job.attempts[-1].tasks[0])
        attachment.channel.send(
            channel.COMMAND, json.dumps({"stays": "no-shell" in options}).encode()
        )
        try:
            variables = json.loads(attachment.receive()[1])
        except EOFError:
            cause = allocating.why_ended(session.load(job.id))
            raise MlschedError(f"Job allocation {job.slurm_id} has been revoked: {cause}") from None
        say(f"Granted job allocation {job.slurm_id}")
        if "no-shell" in options:
            return 0
        variables = os.environ | {k: v for k, v in variables.items() if k not in _OF_NODE}
        try:
            child = subprocess.Popen(command or [os.environ.get("SHELL", "sh")], env=variables)
        except OSError as error:
            raise MlschedError(
                f'Unable to exec command "{error.filename}": {error.strerror}'
            ) from None

        def watch() -> None:
            with suppress(EOFError):
                attachment.receive()
            if child.poll() is None:
                say(f"Job allocation {job.slurm_id} has been revoked.")
                if kill_with:
                    child.send_signal(kill_with)

        in_background(watch)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal gives it to the command too
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda number, _: child.send_signal(number))
        status = status if (status := child.wait()) >= 0 else 128 - status
        say(f"Relinquishing job allocation {job.slurm_id}")
        attachment.channel.send(channel.EXIT, b"%d" % status)
    allocating.await_record(session, job)
    return status
