"""`scancel`: cancelling jobs, or sending them a signal."""

import os
import signal
from typing import Literal

from mlsched.api.updates import require_current
from mlsched.errors import BadInput
from mlsched.model import events
from mlsched.model.messages import Signal
from mlsched.slurm import changes, console, finding, rows, values
from mlsched.slurm.options import Flags

_FLAGS = Flags(f"""
    {console.COMMON} A/account= b/batch ctld f/full H/hurry n/name= me w/nodelist= p/partition=
    Q/quiet s/signal= t/state= u/user= jobname>name
""")
_FILTERS = ("account", "name", "me", "nodelist", "partition", "state", "user")


def run(arguments: list[str]) -> int:
    if not (read := console.read_arguments("scancel", arguments, _FLAGS, "[JOB_ID...]")):
        return 0
    options, job_ids = read[0], finding.parse_ids(read[1])
    number, states = (
        options.get("signal", values.signal_number),
        rows.states_named(options, "state"),
    )
    if not (job_ids or any(options.listed(n) or (n == "me" and n in options) for n in _FILTERS)):
        raise BadInput("No job identification provided")
    if empty := next(
        (n for n in _FILTERS if n != "me" and n in options and not options.listed(n)), ""
    ):
        raise options[empty].fail("it is empty")
    if step := next((each for each in job_ids if each.step not in (None, "batch")), None):
        raise BadInput(f"{step.text}: one step cannot be named; signal its srun, or the job")
    session = console.connect()
    cluster, users = session.overview(), options.listed("user") + [session.user] * ("me" in options)
    is_wanted = finding.owners(users, session, cluster) if users else lambda _: True
    if job_ids:
        found = finding.find(session, job_ids)
        jobs = [job for job in finding.all_of(found) if is_wanted(job.user)]
        for each in (each for each, its in found.items() if not its and "verbose" in options):
            console.say(
                "scancel", f"error: Kill job error on job id {each.text}: {finding.UNKNOWN}"
            )
    else:
        jobs = session.select(None, lambda user: is_wanted(user) and session.may_act_for(user))
    chosen = rows.matching(rows.rows_of(jobs, cluster, joins_arrays=False), options)
    names = changes.targets(
        session, [row.job for row in chosen if not states or row.state in states]
    )
    is_for_script = "batch" in options or any(each.step for each in job_ids)
    target: Literal["steps", "script", "all"]
    target = "all" if "full" in options else "script" if is_for_script else "steps"
    if names and number not in (None, signal.SIGKILL):
        require_current([row.job for row in chosen])
        session.change(
            [events.SignalRequested(name, Signal(number or 0, target)) for name in names]
        )
    elif names:
        session.change([events.CancelRequested(name, os.getuid()) for name in names])
    return 0
