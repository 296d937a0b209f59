"""Getting a submission ready: its spec, and the environment and snapshot that go with it."""

import hmac
import json
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from mlsched.errors import BadInput
from mlsched.model import values
from mlsched.model.environment import (
    SCRIPT_VARIABLE,
    SECRET_VARIABLE,
    Environment,
    inheritable,
    own_limits,
)
from mlsched.model.overview import Overview
from mlsched.model.spec import JobSpec, Snapshot
from mlsched.spec import arrays
from mlsched.spec.building import build_spec
from mlsched.spec.options import parse_options

MAX_ENVIRONMENT_BYTES = 1024 * 1024


class Request(NamedTuple):
    """A submission that has passed every check that needs no cluster."""

    spec: JobSpec
    options: dict[str, Any]


def working_folder(options: Mapping[str, Any]) -> str:
    try:
        return values.text(4096)(os.path.abspath(os.path.expanduser(options.get("cwd", "."))))
    except FileNotFoundError:
        raise BadInput(
            "the current folder no longer exists; change to another, or give --cwd"
        ) from None
    except ValueError as error:
        raise BadInput(f"the working folder's name: {error}") from None


def prepare(
    command: object, given: Mapping[str, object], script_text: str | None = None, **fields: Any
) -> Request:
    """Check the options and build the spec. `fields` are spec fields that have no option.

    `--begin` and `--deadline` are settled at submission, by the cluster's clock.
    """
    cwd = working_folder(options := parse_options(given))
    if script_text is not None:  # after the checks of `--env`, whose limits it may pass
        options["env"] = options.get("env", {}) | {SCRIPT_VARIABLE: script_text}
    if not options.keys() & {"array", "sweep", "samples", "sweep_seed"}:
        return Request(build_spec(command, options, cwd, 0.0, **fields), options)
    array = arrays.build_array(options)
    spec = build_spec(command, options, cwd, 0.0, expands=array, **fields)
    commands = [*spec.command, *(word for task in spec.graph for word in task.command)]
    arrays.check_blanks(array, [*commands, *options.get("env", {}).values()])
    return Request(spec, options)


def with_blobs(
    request: Request, cluster: Overview, secret: str, earlier: Environment | None = None
) -> tuple[JobSpec, dict[str, bytes]]:
    """Capture the environment and snapshot. A rerun keeps `earlier` unless options change it."""
    spec, options = request
    blobs: dict[str, bytes] = {}

    def add(content: bytes) -> str:
        # Keyed, so that nobody can work out the name from a guess at the content.
        digest = hmac.new(secret.encode(), content, "sha256").hexdigest()
        blobs[digest] = content
        return digest

    node_env = options.get("node_env", spec.node_env if earlier else cluster.settings.node_env)
    environment = Environment({}, (earlier.explicit if earlier else {}) | options.get("env", {}))
    if spec.launcher or spec.driver or (spec.script and spec.workers > 1):
        environment.explicit[SECRET_VARIABLE] = os.urandom(32).hex()
    if earlier and not (node_env or "node_env" in options):
        environment = earlier._replace(explicit=environment.explicit)
    elif not node_env:
        inherited = inheritable(os.environ)
        environment = Environment(inherited, environment.explicit, _umask(), _soft_limits())
    if options.get("snapshot", cluster.settings.snapshot and not earlier):
        from pathlib import Path

        from mlsched.api.snapshot import freeze

        frozen = freeze(Path(spec.cwd), cluster.settings.snapshot_limit_mib)
        command = tuple(map(frozen.relocate, spec.command))
        about = (frozen.subfolder, str(frozen.root), frozen.commit, frozen.has_edits)
        spec = replace(spec, command=command, tree=Snapshot(add(frozen.archive), *about))
        environment = environment._replace(
            inherited=frozen.relocate_imports(environment.inherited),
            explicit=frozen.relocate_imports(environment.explicit),
        )
    elif "snapshot" in options:
        spec = replace(spec, tree=None)
    encoded, script = environment.encode(), environment.explicit.get(SCRIPT_VARIABLE)
    if len(encoded) - (len(json.dumps(script)) if script else 0) > MAX_ENVIRONMENT_BYTES:
        raise BadInput(
            f"the environment is larger than the limit of {MAX_ENVIRONMENT_BYTES >> 20}M"
        )
    may_default = not (
        earlier or spec.pty or spec.is_attached or spec.driver or "preemptible" in options
    )
    if may_default and cluster.settings.preemptible:
        spec = replace(spec, preemptible=True)
    spec = replace(spec, node_env=node_env, environment_blob=add(encoded))
    return spec, {digest: blobs.get(digest, b"") for digest in spec.blobs}


def _soft_limits() -> dict[str, int]:
    """Leave out what a login machine imposes to protect itself, and another system's limits."""
    return {
        name: soft
        for name, (soft, hard) in own_limits().items()
        if sys.platform == "linux" and (soft != hard or name not in ("as", "cpu", "data", "nproc"))
    }


def _umask() -> int | None:
    """Read the umask from /proc, since `os.umask` would change it for other threads."""
    with suppress(OSError, IndexError), open("/proc/self/status", "rb") as status:
        return int(status.read().split(b"Umask:")[1].split()[0], 8)
    return None
