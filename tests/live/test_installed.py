"""The wheel, installed away from the checkout, as a newcomer has it."""

import os
import pwd
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

from tests.cluster import LiveCluster

ROOT = Path(__file__).parents[2]
SOURCES = ("mlsched", "beat", "workers", "examples", "pyproject.toml", "README.md", "LICENSE")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    copy = tmp_path_factory.mktemp("source")
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, copy / name)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation"],
        cwd=copy,
        check=True,
        capture_output=True,
    )
    (built,) = (copy / "dist").glob("*.whl")
    return built


def test_the_wheel_has_every_module_under_a_prefixed_name(wheel):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if name.endswith(".py")}
    modules = (
        str(path.relative_to(ROOT)) for name in SOURCES[:4] for path in (ROOT / name).rglob("*.py")
    )
    assert packed == {
        name if name.startswith("mlsched/") else f"mlsched_{name}" for name in modules
    }


def account():
    """As root, another account, with a Python that it may run."""
    if os.geteuid() != 0:
        return sys.executable, {}
    nobody = pwd.getpwnam("nobody")
    user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
    for python in (
        os.path.realpath(sys.executable),
        "/usr/bin/python{}.{}".format(*sys.version_info),
    ):
        try:
            if (
                subprocess.run([python, "-c", "import ctypes, tomllib"], cwd="/", **user).returncode
                == 0
            ):
                return python, user
        except OSError:
            continue
    pytest.skip("no Python of this version that an account other than root may run")


@pytest.fixture
def newcomer(wheel):
    """No system Redis, torch or root; a long home with spaces; a `workers.py` of their own."""
    python, user = account()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        base = Path(folder)
        subprocess.run([python, "-m", "venv", "--without-pip", base / "venv"], check=True)
        pip = [
            sys.executable,
            "-m",
            "pip",
            "--python",
            base / "venv/bin/python",
            "install",
            "--quiet",
        ]
        subprocess.run(
            [*pip, "-c", ROOT / "constraints.txt", wheel], check=True, capture_output=True
        )
        (project := base / ("a long name " * 12) / "project").mkdir(parents=True)
        for name in ("workers", "beat", "celery", "redis"):
            (project / f"{name}.py").write_text("MINE = True")
        for path in (base, project.parent, project) if user else ():
            os.chown(path, user["user"], user["group"])
        cluster = LiveCluster(
            project.parent / "home", program=[base / "venv/bin/mlsched"], cwd=project, **user
        )
        cluster.env = {
            "MLSCHED_HOME": str(cluster.home),
            "PATH": str(base / "venv/bin"),
            "LOGNAME": "ann",
        }
        yield cluster
        cluster.close()


@pytest.mark.timeout(600)
def test_a_newcomer_needs_nothing_but_the_wheel(newcomer):
    newcomer.up("--cpus=1")
    assert "valkey-server" in newcomer.run("doctor").stdout
    code = (
        "import time, mlsched, workers; mlsched.report(loss=1); print(workers.MINE); "
        "time.sleep(600)"
    )
    assert newcomer.run("submit", "--", "python", "-c", code).stdout == "ann-1\n"
    follower = newcomer.spawn("logs", "-f", 1)
    assert follower.stdout.readline() == "True\n"
    newcomer.run("submit", "--", "python", "-V")
    assert "too few free cores" in newcomer.run("why", 2).stdout
    newcomer.run("cancel", 1)
    assert follower.wait(60) == 0
    newcomer.run("wait", 2)
    assert "[all]" in newcomer.run("demo", status=2).stderr
    newcomer.run("down")
