"""Guests' disks. A root disk is built once and cached; a second disk has today's mlsched.

Building needs root, Debian's archive and PyPI. `python -m tests.machines.images NAME` builds one.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

PROJECT = Path(__file__).parents[2]
CACHE = Path(os.environ.get("MLSCHED_GUEST_CACHE", Path.home() / ".cache/mlsched-guests"))
RELEASE = "1662ff4dcb9c96954467989c747f32371897e31a"
KEY = CACHE / "key"
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
MACHINE = (
    "systemd systemd-sysv libpam-systemd dbus udev kmod linux-image-cloud-amd64 tiny-initramfs "
    "openssh-server iproute2 procps python3-venv"
)
NETWORK = "[Match]\nMACAddress=52:54:00:12:34:56\n[Network]\nAddress=10.0.2.15/24\n"
FILES = {
    "etc/fstab": "/dev/vda /opt ext4 defaults 0 0\n",
    "etc/hostname": "",  # the kernel's command line names each guest
    "etc/hosts": "127.0.0.1 localhost\n10.1.0.1 head\n10.1.0.2 node2\n10.1.0.3 node3\n",
    "etc/resolv.conf": "",
    "etc/systemd/network/10-host.network": NETWORK,
    "etc/ssh/sshd_config.d/guest.conf": "AuthorizedKeysFile /etc/ssh/key.pub\nMaxSessions 100\n",
}
#: Units that only cost time under emulation.
MASKED = (
    "apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer e2scrub_all.timer fstrim.timer "
    "e2scrub_reap.service getty-static.service getty@tty1.service serial-getty@ttyS0.service "
    "ldconfig.service systemd-journal-catalog-update.service systemd-hwdb-update.service"
)
_PROGRAMS = ("qemu-system-x86_64", "qemu-img", "mmdebstrap", "mke2fs", "ssh")


def missing():
    """Say what the host lacks, if anything."""
    needs = [name for name in _PROGRAMS if not shutil.which(name)]
    return ", ".join(needs + ["root"] * bool(os.geteuid()))


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


def chroot(root, script):
    """Run a script in the folder, with the host's name servers and certificates for pip."""
    mounts = f"mount --bind {root} {root} && mount -t proc proc {root}/proc"
    mounts += f" && mount --rbind /dev {root}/dev"
    for path in ("/etc/resolv.conf", CERTIFICATES):
        mounts += f" && mount --bind {path} {root}{path}"
    env = {
        "PATH": "/usr/sbin:/usr/bin",
        "PIP_CERT": CERTIFICATES,
        "PIP_NO_CACHE_DIR": "1",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "PIP_CONSTRAINT": "/var/tmp/constraints.txt",
    } | {name: value for name, value in os.environ.items() if name == "PIP_INDEX_URL"}
    shutil.copy(PROJECT / "constraints.txt", root / "var/tmp")
    inside = f'{mounts} && exec chroot {root} sh -ec "$0"'
    run("unshare", "--mount", "sh", "-c", inside, script, env=env)


def bootstrap(suite, packages, root):
    """Install Debian into a folder."""
    unread = ("/usr/share/doc/*", "/usr/share/man/*", "/usr/share/locale/*")
    run(
        *("mmdebstrap", "--quiet", "--variant=apt", f"--include=ca-certificates {packages}"),
        *(f"--dpkgopt=path-exclude={pattern}" for pattern in unread),
        *("--dpkgopt=force-unsafe-io", suite, root),
    )


def download_torch(folder):
    """Take the build of torch that the host would install, which may be one for CPUs."""
    pinned = ("-c", PROJECT / "constraints.txt")
    run(sys.executable, "-m", "pip", "download", "-q", *pinned, "-d", folder, "torch")


def add_torch(root):
    download_torch(root / "wheels")
    chroot(root, "python3 -m venv /srv/torch; /srv/torch/bin/pip install -q /wheels/*")
    shutil.rmtree(root / "wheels")


def add_containers(root):
    from tests.machines.registry import add_images

    add_images(root)


@dataclass(frozen=True)
class Image:
    suite: str
    packages: str = ""
    #: What else to put into the root folder.
    add: object = None
    size: str = "3G"


IMAGES = {
    "bookworm": Image("bookworm"),
    "lab": Image("bookworm", "nfs-kernel-server openmpi-bin python3-mpi4py", add_torch, "16G"),
    "trixie": Image(
        "trixie",
        "docker.io docker-cli docker-compose docker-buildx podman catatonit uidmap iptables",
        add_containers,
        "40G",
    ),
}


def _dependencies():
    return tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["dependencies"]


def _make_disk(folder, disk, size):
    run("mke2fs", "-q", "-t", "ext4", "-d", folder, disk, size, stdout=subprocess.DEVNULL)


def _build_root(image, folder):
    root = folder / "root"
    bootstrap(image.suite, f"{MACHINE} {image.packages}", root)
    if image.add:
        image.add(root)
    for path, text in FILES.items():
        (root / path).write_text(text)
    shutil.copy(KEY.with_suffix(".pub"), root / "etc/ssh/key.pub")
    (root / "usr/local/bin/mlsched").symlink_to("/opt/mlsched/bin/mlsched")
    chroot(
        root,
        f"""
        for name in ann bob; do useradd --create-home --password '*' --shell /bin/bash $name; done
        systemctl --quiet enable systemd-networkd
        systemctl --quiet mask {MASKED}
        """,
    )
    shutil.copy(next(root.glob("boot/vmlinuz-*")), folder / "kernel")
    _make_disk(root, folder / "root.img", image.size)
    (root / "var/tmp/needs.txt").write_text("\n".join(_dependencies()))
    chroot(
        root, "python3 -m venv /opt/mlsched; /opt/mlsched/bin/pip install -qr /var/tmp/needs.txt"
    )


def cached(name):
    """Return the folder with an image's kernel and root disk, which is built if need be."""
    image = IMAGES[name]
    recipe = (image.suite, image.packages, MACHINE, FILES, MASKED, _dependencies())
    pins = (PROJECT / "constraints.txt").read_text()
    folder = CACHE / f"{name}-{hashlib.sha256(f'{recipe}{pins}'.encode()).hexdigest()[:12]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not KEY.exists():
            run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", KEY)
        if not (folder / "built").exists():
            for old in CACHE.glob(f"{name}-*"):
                shutil.rmtree(old)
            folder.mkdir()
            _build_root(image, folder)
            (folder / "built").touch()
    return folder


def copy_project(folder):
    listed = ("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for path in subprocess.check_output(listed, cwd=PROJECT, text=True).split("\0"):
        if (PROJECT / path).is_file():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(PROJECT / path, folder / path)


def build_wheel(source, folder):
    pip = (sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation")
    run(*pip, "--wheel-dir", folder, source)
    shutil.rmtree(source / "build")


def _add_release(folder):
    """Build the wheel of the last release, if the clone has its history."""
    archive = subprocess.run(["git", "archive", RELEASE], cwd=PROJECT, capture_output=True)
    with tempfile.TemporaryDirectory() as source:
        if archive.returncode == 0:
            run("tar", "-xC", source, input=archive.stdout)
            build_wheel(Path(source), folder)


@cache
def product_disk(name, scratch):
    """Return a disk for /opt, with the working tree installed by the guest's own pip."""
    root, disk = cached(name) / "root", scratch / f"{name}-opt.img"
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (root / "opt/released").exists():
            _add_release(root / "opt/released")
        for old in ("src", "wheels"):
            shutil.rmtree(root / "opt" / old, ignore_errors=True)
        copy_project(root / "opt/src")
        build_wheel(root / "opt/src", root / "opt/wheels")
        chroot(root, "/opt/mlsched/bin/pip install -q --no-deps --force-reinstall /opt/wheels/*")
        _make_disk(root / "opt", disk, "1G")
    return disk


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(cached(name))
