"""Container engines, and getting an image through one."""

import csv
import io
import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .account import Account, acting_as
from .launch import ContainerOrder, LaunchFailed

_ANSWER_SECONDS = 300


class Engine(NamedTuple):
    program: str
    variables: dict[str, str]

    @property
    def name(self) -> str:
        return os.path.basename(self.program)

    @property
    def is_podman(self) -> bool:
        return self.name == "podman"

    @property
    def is_rootless(self) -> bool:
        return self.is_podman and os.geteuid() != 0

    def run(self, *arguments: str, given: bytes = b"") -> subprocess.CompletedProcess[bytes]:
        try:
            return subprocess.run(
                [self.program, *arguments],
                env=self.variables,
                input=given,
                capture_output=True,
                timeout=_ANSWER_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            said = error.strerror if isinstance(error, OSError) else "it does not answer"
            return subprocess.CompletedProcess(arguments, 1, b"", str(said).encode())

    def run_long(
        self, arguments: Sequence[str], is_called_off: Callable[[float], bool], **options: Any
    ) -> subprocess.CompletedProcess[bytes] | None:
        """Run something that may take hours, such as a download. None if the task is called off."""
        with tempfile.TemporaryFile() as printed, tempfile.TemporaryFile() as said:
            process = subprocess.Popen(
                [self.program, *arguments],
                env=self.variables,
                stdin=subprocess.DEVNULL,
                stdout=printed,
                stderr=said,
                **options,
            )
            while process.poll() is None:
                if is_called_off(0.2):
                    process.kill()
                    process.wait()
                    return None
            printed.seek(0)
            said.seek(0)
            return subprocess.CompletedProcess("", process.returncode, printed.read(), said.read())

    @staticmethod
    def complaint(failed: subprocess.CompletedProcess[bytes]) -> str:
        lines = failed.stderr.decode(errors="replace").splitlines()
        useful = [line.strip() for line in lines if line.strip() and "--help" not in line]
        return useful[-1][:600] if useful else f"it exited with {failed.returncode}"


def find_image(
    order: ContainerOrder, empty_folder: str, is_called_off: Callable[[float], bool]
) -> tuple[Engine, dict[str, Any]] | None:
    """Return an engine that has the image or can pull it, and the image's description."""
    engines, complaints = [Engine(each, order["variables"]) for each in order["engines"]], []
    for pulls in (False, True):
        for engine in engines:
            if pulls:
                # Podman reads a name such as `dir:x` as a path, which must lead nowhere.
                pull = ("pull", "--quiet", order["image"])
                if not (pulled := engine.run_long(pull, is_called_off, cwd=empty_folder)):
                    return None
                if pulled.returncode:
                    complaints.append(f"{engine.name}: {engine.complaint(pulled)}")
                    continue
            if not (found := engine.run("image", "inspect", order["image"])).returncode:
                return engine, json.loads(found.stdout)[0]
    raise LaunchFailed(f"cannot get the image {order['image']}; {'; '.join(complaints)}")


def with_python_path(variables: dict[str, str], of_image: str | None) -> dict[str, str]:
    """Keep the image's PYTHONPATH, which the job's would replace."""
    entries = filter(None, (variables["PYTHONPATH"], of_image))
    return variables | {"PYTHONPATH": os.pathsep.join(entries)}


def csv_fields(*fields: str) -> str:
    csv.writer(line := io.StringIO()).writerow(fields)
    return line.getvalue().removesuffix("\r\n")


def mount_flags(source: str, target: str) -> list[str]:
    return ["--mount", csv_fields("type=bind", f"source={source}", f"destination={target}")]


def folders_to_mount(order: ContainerOrder, tmp: str | None, account: Account | None) -> list[str]:
    """Leave out a home that is missing, and each folder that is already within another."""
    with acting_as(account):
        paths = [*filter(os.path.isdir, order["home"]), *order["mounts"], *filter(None, [tmp])]
        plain = {path for path in paths if os.path.realpath(path) == path and os.path.isdir(path)}
    outer = tuple(f"{path}/" for path in plain)
    return [p for p in dict.fromkeys(paths) if not (p in plain and p.startswith(outer))]
