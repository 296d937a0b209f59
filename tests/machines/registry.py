"""What a guest has in place of registries: container images made of Debian's packages."""

import re
import shutil

from tests.machines.images import PROJECT, bootstrap, chroot, download_torch, run

PYTHON = "python3 python-is-python3"


def _dockerfile_packages():
    text = (PROJECT / "Dockerfile").read_text()
    return re.search(r"--no-install-recommends ([\w+ -]+)", text)[1]


def _add_python_image(root):
    """Stand in for python:3.11-slim-bookworm, with an archive and an index of its own.

    torch and scikit-learn are installed already, as that would take long under emulation.
    """
    bootstrap(
        "bookworm", f"{PYTHON} python3-pip libpython3-dev apt-utils", base := root / "srv/base"
    )
    next(base.glob("usr/lib/python3*/EXTERNALLY-MANAGED")).unlink()
    download_torch(base / "srv/large")
    shutil.copy(PROJECT / "pyproject.toml", base / "srv")
    needs = "p = tomllib.load(open('/srv/pyproject.toml', 'rb'))['project']"
    needs += "; print(*p['dependencies'], *p['optional-dependencies']['all'], sep='\\n')"
    chroot(
        base,
        f"""
        pip install -q /srv/large/* scikit-learn; rm -r /srv/large
        python -c "import tomllib; {needs}" | grep -Ev '^(torch|sci|numpy)' > /srv/needs.txt
        pip download -q -d /srv/wheels -r /srv/needs.txt setuptools
        printf '[global]\\nno-index = true\\nfind-links = /srv/wheels\\n' > /etc/pip.conf
        apt-get update -qq; mkdir -p /srv/debs/partial; cd /srv/debs
        apt-get install -qq --download-only --no-install-recommends \\
            -o Dir::Cache::archives=/srv/debs {_dockerfile_packages()}
        apt-ftparchive packages . > Packages
        rm -r /var/lib/apt/lists/*
        echo 'deb [trusted=yes] file:/srv/debs ./' > /etc/apt/sources.list
        """,
    )
    run("tar", "-C", base, "-cf", root / "srv/python.tar", ".")
    shutil.rmtree(base)


def _add_small_image(root):
    """Add an image with only Python, as a tar file and for Apptainer."""
    bootstrap("bookworm", PYTHON, small := root / "srv/small")
    (small / "etc/in-image").touch()
    run("tar", "-C", small, "-cf", root / "srv/small.tar", ".")
    prefix = ("--prefix", root / "srv/apptainer", "--relocate-prefix", "/srv/apptainer")
    run("micromamba", "create", "-q", "-y", *prefix, "-c", "conda-forge", "apptainer")
    (root / "usr/local/bin/apptainer").symlink_to("/srv/apptainer/bin/apptainer")
    chroot(root, "PATH=$PATH:/srv/apptainer/bin apptainer -q build /srv/small.sif /srv/small")
    shutil.rmtree(small)


def add_images(root):
    _add_small_image(root)
    _add_python_image(root)
    # The engines start when they are first used.
    chroot(root, "systemctl --quiet disable docker.service containerd.service podman-restart")
