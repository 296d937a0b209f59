"""`--image`: the command runs in a container, under Docker, Podman or Apptainer."""

import os
import re
import shutil
from collections.abc import Mapping

from mlsched.seams import Driver, TaskContext

from ..accounts import own_name
from ..supervisor.launch import ContainerOrder

#: The variables that describe software on the submitter's machine.
_OF_THE_HOST = re.compile(
    r"PATH|LANG|HOSTNAME|SHELL|(LD|LC|XDG|_?CONDA|MAMBA|VIRTUAL_ENV|NVIDIA|BASH_FUNC)(_.*)?"
    r"|PYTHON(HOME|USERBASE)|CUDA_(HOME|PATH|VERSION)"
)
#: What an engine's client gets of the node's own variables.
_FOR_ENGINES = re.compile(
    r"PATH|HOME|(XDG|DBUS)_.*|(DOCKER|CONTAINERS?|REGISTRY)_.*|(?i:\w+_proxy)"
)


def _home(variables: Mapping[str, str]) -> list[str]:
    """The home folder, if the container is to see it. Images keep their own software in /root."""
    home = variables.get("HOME", "/")
    return [] if home in ("/", "/root") else [home]


def _real_gpus(task: TaskContext) -> list[str]:
    return [gpu.uuid for gpu in task.attempt_gpus if not gpu.is_declared]


class ContainerDriver(Driver):
    may_suspend = False

    def inherited(self, task: TaskContext, variables: dict[str, str]) -> dict[str, str]:
        """Leave out the paths that lead nowhere in the container."""
        seen = tuple(f"{path}/" for path in (task.workdir, *_home(variables), *task.spec.mounts))

        def leads_nowhere(value: str) -> bool:
            top = re.match(r"/[^/]+", value)  # a key in base64 may begin with a slash too
            return bool(top and os.path.lexists(top[0]) and not f"{value}/".startswith(seen))

        entries = variables.get("PYTHONPATH", "").split(os.pathsep)
        own = os.pathsep.join(entry for entry in entries if not leads_nowhere(entry))
        return {
            name: value
            for name, value in (variables | {"PYTHONPATH": own}).items()
            if _fits_a_line(name, value)
            and not _OF_THE_HOST.fullmatch(name)
            and (name.startswith(("APPTAINER_", "PYTHONPATH")) or not leads_nowhere(value))
        }

    def defaults(self, task: TaskContext) -> dict[str, str]:
        # The home folder's packages are for another Python, and the image lacks the account.
        return {"PYTHONNOUSERSITE": "1", "USER": task.assignment.account or own_name()}

    def variables(self, task: TaskContext) -> dict[str, str]:
        # Images set this to `all`, which NVIDIA's runtime would obey.
        return {"NVIDIA_VISIBLE_DEVICES": ",".join(_real_gpus(task)) or "void"}


def _fits_a_line(name: str, value: str) -> bool:
    """Engines read variables from lines of UTF-8."""
    return not (re.search(r"\s", name) or re.search("[\n\ud800-\udfff]", name + value))


def _daemon_engines() -> list[str]:
    docker, podman = shutil.which("docker"), shutil.which("podman")
    if docker and podman:  # Red Hat's `docker` is a script that runs Podman
        with open(docker, "rb") as file:
            is_alias = b"podman" in file.read(1024) or os.path.samefile(docker, podman)
        return [podman] if is_alias else [docker, podman]
    return list(filter(None, (docker, podman)))


def order_container(
    task: TaskContext, name: str, variables: Mapping[str, str], folders: list[str]
) -> ContainerOrder | None:
    """Describe the task's container, if it has one. `folders` are mlsched's own for it."""
    if not (image := task.spec.image):
        return None
    is_file = image.endswith(".sif")
    engines = [] if is_file else _daemon_engines()
    if apptainer := None if engines else shutil.which("apptainer"):
        engines = [apptainer]
        image = os.path.join(task.spec.cwd, image) if is_file else f"docker://{image}"
    elif not engines:
        needs = "Apptainer" if is_file else "Docker, Podman or Apptainer"
        raise ValueError(f"the image {image} needs {needs}, which is not on the node's PATH")
    elif broken := [each for each in variables.items() if not _fits_a_line(*each)]:
        raise ValueError(f"a container cannot be given {broken[0][0]}, which is not one line")
    return {
        "name": name,
        "image": image,
        "engines": engines,
        "is_apptainer": bool(apptainer),
        "variables": {n: v for n, v in os.environ.items() if _FOR_ENGINES.fullmatch(n)},
        "mounts": [*task.spec.mounts, *folders],
        "home": _home(variables),
        "gpus": _real_gpus(task),
    }
