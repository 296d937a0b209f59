"""What `scontrol show` prints: for each job, node or partition, lines of `Name=value`."""

import os

from mlsched.model.arrays import MAX_JOBS
from mlsched.model.node import MAIN_PARTITION
from mlsched.model.overview import Overview
from mlsched.slurm import console, finding, hostlist, rows
from mlsched.slurm.nodes import Member
from mlsched.slurm.rows import Row, date
from mlsched.slurm.selectors import CLUSTER_NAME

Record = list[dict[str, object]]
_NODE_STATES = {"draining": "MIXED+DRAIN", "drained": "IDLE+DRAIN"}


def of_job(row: Row) -> Record:
    job, spec, script = row.job, row.spec, row.script

    def given(name: str) -> str:
        return script.given.get(name) or "(null)"

    array: dict[str, object] = {}
    if element := spec.element:
        array = {"ArrayJobId": row.numbers[0], "ArrayTaskId": row.index}
        array |= {"ArrayTaskThrottle": element.limit} if element.limit else {}
    lines: Record = [
        {"JobId": row.numbers[1], **array, "JobName": spec.name},
        {"UserId": f"{row.user}({finding.uid_of(row.user)})", "MlschedId": job.id},
        {"Account": given("account"), "QOS": script.given.get("qos", "normal")},
        {"JobState": row.state, "Reason": row.reason, "Dependency": row.dependency},
        {
            "Requeue": int(spec.may_requeue),
            "Restarts": row.restarts,
            "BatchFlag": int(not script.is_attached),
            "ExitCode": row.exit,
        },
        {
            "RunTime": rows.duration(row.seconds, is_padded=True),
            "TimeLimit": rows.duration(spec.time_seconds, is_padded=True),
        },
        {"SubmitTime": date(job.submitted_at, "Unknown")},
        {
            "StartTime": date(row.started_at or job.not_before, "Unknown"),
            "EndTime": date(row.ends_at, "Unknown"),
        },
        {"Partition": row.partition},
        {"ReqNodeList": given("nodelist"), "ExcNodeList": given("exclude")},
        {"NodeList": row.node_list},
        {"BatchHost": row.nodes[0]} if row.nodes else {},
        {
            "NumNodes": row.node_count,
            "NumCPUs": row.cpus,
            "NumTasks": script.tasks,
            "CPUs/Task": script.cpus_per_task or 1,
        },
        {"TRES": row.allocated or row.requested},
        {"MinCPUsNode": spec.cpus or 1, "MinMemoryNode": rows.size(spec.mem_mib or 0)},
        {"Features": given("constraint")},
        {"Command": row.command},
        {"WorkDir": spec.cwd},
        {"Comment": given("comment")} if "comment" in script.given else {},
    ]
    if row.file(None):
        files = {"StdErr": script.error, "StdIn": script.input or os.devnull, "StdOut": None}
        lines += ({name: row.file(pattern)} for name, pattern in files.items())
    lines.append({"TresPerNode": f"gres:gpu:{spec.gpus}"} if spec.gpus else {})
    return list(filter(None, lines))


def _resources(cpus: int, mem_mib: int, gpus: int) -> str:
    amounts = {"cpu": cpus, "mem": mem_mib and rows.size(mem_mib), "gres/gpu": gpus}
    return ",".join(f"{name}={amount}" for name, amount in amounts.items() if amount)


def of_node(member: Member) -> Record:
    spec, booked = member.node.spec, member.node.booked
    lines: Record = [
        {"NodeName": spec.name},
        {"CPUAlloc": booked.cpus, "CPUTot": len(spec.cpus), "CPULoad": member.load},
        {"AvailableFeatures": member.features},
        {"ActiveFeatures": member.features},
        {"Gres": member.gres},
        {"NodeAddr": spec.address or spec.host, "NodeHostName": spec.host},
        {"RealMemory": spec.mem_mib, "AllocMem": booked.mem_mib, "FreeMem": member.free_mem_mib},
        {"State": _NODE_STATES.get(member.state, member.state.upper()), "ThreadsPerCore": 1},
        {"Partitions": ",".join(spec.partitions_named)},
        {"CfgTRES": _resources(len(spec.cpus), spec.mem_mib, len(spec.gpus))},
        {"AllocTRES": _resources(booked.cpus, booked.mem_mib, booked.gpus)},
    ]
    return [*lines, {"Reason": member.reason}] if member.reason else lines


def of_partition(name: str, members: list[Member]) -> Record:
    specs = [member.node.spec for member in members]
    cpus, gpus = sum(len(s.cpus) for s in specs), sum(len(s.gpus) for s in specs)
    return [
        {"PartitionName": name},
        {"AllowGroups": "ALL", "AllowAccounts": "ALL", "AllowQos": "ALL"},
        {"Default": "YES" if name == MAIN_PARTITION else "NO", "DefaultTime": "NONE"},
        {"MaxNodes": "UNLIMITED", "MaxTime": "UNLIMITED", "MaxCPUsPerNode": "UNLIMITED"},
        {"Nodes": hostlist.compress(spec.name for spec in specs) or "(null)"},
        {"State": "UP", "TotalCPUs": cpus, "TotalNodes": len(specs)},
        {"DefMemPerNode": "UNLIMITED", "MaxMemPerNode": "UNLIMITED"},
        {"TRES": _resources(cpus, sum(spec.mem_mib for spec in specs), gpus)},
    ]


def configuration(cluster: Overview) -> list[str]:
    settings = {
        "ClusterName": CLUSTER_NAME,
        "GresTypes": "gpu",
        "KillWait": f"{cluster.settings.grace_seconds:g} sec",
        "MaxArraySize": MAX_JOBS,
        "MaxJobCount": cluster.settings.queue_limit,
        "MinJobAge": f"{rows.KEPT_SECONDS} sec",
        "MpiDefault": "none",
        "SelectType": "select/cons_tres",
        "SLURM_VERSION": console.VERSION,
    }
    title = f"Configuration data as of {date(cluster.now, '')}"
    return [title, *(f"{name:<23} = {value}" for name, value in settings.items())]
