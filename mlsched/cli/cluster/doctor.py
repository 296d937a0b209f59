"""`doctor`: what works on this machine, and how to mend what does not."""

import os
import shutil
import sys
from collections.abc import Iterator
from importlib.util import find_spec

from mlsched.api import admin
from mlsched.api.session import Session
from mlsched.cli.cluster import enforcement
from mlsched.cli.extras import INSTALL, need_linux
from mlsched.cli.parser import Parser
from mlsched.cli.terminal import print_json, print_table, say
from mlsched.errors import MlschedError
from mlsched.local import control, redis_server
from mlsched.local.config import load_settings
from mlsched.local.finding import given_url
from mlsched.local.home import Home
from mlsched.local.roles import gpu_findings, node_findings
from mlsched.model import wording
from mlsched.model.node import Finding, NodeState
from mlsched.model.urls import public_url

_FULL_DISK_MIB, _LOW_DISK_MIB = 100, 1024


def doctor(parser: Parser) -> int:
    parser.add_argument(
        "--gpu",
        action="store_true",
        help="run trial jobs on up to two idle GPUs, for a few minutes",
    )
    arguments = parser.read()
    home, url = Home.find(), given_url(arguments.url)
    if arguments.gpu:
        need_linux()
        findings = gpu_findings(say)
    else:
        findings = [*_machine(home, needs_server=url is None), *_cluster(home, url)]
    if arguments.json:
        print_json([finding._asdict() for finding in findings])
    else:
        print_table(
            None,
            (
                (f.status, f.check, f.detail + (f"; {f.remedy}" if f.remedy else ""))
                for f in findings
            ),
        )
    return int(any(finding.status == "problem" for finding in findings))


def _machine(home: Home, needs_server: bool) -> Iterator[Finding]:
    if sys.platform != "linux":
        yield Finding("system", "note", "only the client works here, since nodes need Linux")
        return
    if needs_server:
        try:
            yield Finding("Redis", "ok", "{} (version {})".format(*redis_server.find_server()))
        except MlschedError as error:
            yield Finding("Redis", "problem", str(error))
    try:
        load_settings(home, ())
    except MlschedError as error:
        yield Finding("settings", "problem", str(error))
    existing = next(path for path in (home.path, *home.path.parents) if path.exists())
    free_mib = shutil.disk_usage(existing).free >> 20
    detail = f"{home.path}, with {wording.size(free_mib)} free"
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        yield Finding(
            "home",
            "problem",
            f"{existing} is not a folder that you can write to",
            "set MLSCHED_HOME",
        )
    elif free_mib < _LOW_DISK_MIB:
        remedy = "free some space, as with `mlsched clean`, or set MLSCHED_HOME"
        yield Finding("home", "problem" if free_mib < _FULL_DISK_MIB else "note", detail, remedy)
    else:
        yield Finding("home", "ok", detail)
    yield from node_findings()
    if not find_spec("torch"):
        detail = "not installed; the demo, `policy train`, serving and estimates need it"
        yield Finding("torch", "note", detail, f"it comes with: {INSTALL}")


def _cluster(home: Home, url: str | None) -> Iterator[Finding]:
    if url is None and control.running(home) is None:
        yield Finding(
            "cluster", "note", "none is running here", "start one with `mlsched up --detach`"
        )
        return
    try:
        session = Session(url)
        cluster, durable = session.overview(), admin.is_durable(session)
    except MlschedError as error:
        yield Finding("cluster", "problem", str(error))
        return
    yield Finding("cluster", "ok", public_url(session.url))
    if durable is False:
        remedy = "set appendonly yes and appendfsync always in Redis"
        yield Finding("durability", "problem", "a crash of Redis can lose jobs", remedy)
    if not cluster.scheduler_running:
        yield Finding("scheduler", "problem", "not running", "start one with `mlsched scheduler`")
    if cluster.policy_error:
        yield Finding("policy", "problem", cluster.policy_error)
    if set_aside := admin.rejected_events(session):
        detail = (
            f"{len(set_aside)} could not be used and were set aside; the latest: {set_aside[0]}"
        )
        yield Finding("events", "note", detail, "`mlsched info` lists more")
    for name, node in cluster.nodes.items():
        is_up = node.state is NodeState.UP
        if trouble := node.trouble(cluster.now) if is_up else node.state.value:
            yield Finding(
                f"node {name}", "problem", trouble, f"look at its log on {node.spec.host}"
            )
    yield from enforcement.findings(
        node.spec for node in cluster.nodes.values() if node.state is NodeState.UP
    )
    if not cluster.nodes:
        yield Finding("nodes", "note", "none has joined", "start one with `mlsched node`")
