"""QEMU guests with kernels of their own. They reach each other, and nothing else."""

import json
import os
import select
import shlex
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress

from tests.cluster import free_port, until
from tests.machines import images

NAMES = ("head", "node2", "node3")
PATIENCE_SECONDS = 300
#: With fixed addresses, QEMU need not translate Python anew for each process.
_KERNEL = (
    "root=/dev/nvme0n1 rw console=ttyS0 quiet mitigations=off apparmor=0 nvme_core.io_timeout=300 "
    "norandmaps systemd.default_device_timeout_sec=300 systemd.show_status=yes"
)
_KERNEL_SECONDS = 90


def eventually(condition, seconds=PATIENCE_SECONDS):
    return until(lambda: condition() or select.select([], [], [], 2)[0], seconds)


class Switch:
    """Passes Ethernet frames between guests, through Unix sockets."""

    def __init__(self, folder):
        self.path, self._folder = str(folder / "switch"), folder
        #: The guests whose cables are cut.
        self.cut = set()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(self.path)
        threading.Thread(target=self._pass_frames, daemon=True).start()

    def port(self, name):
        return str(self._folder / f"{name}.port")

    def _pass_frames(self):
        while True:
            frame, source = self._socket.recvfrom(65536)
            live = {self.port(name) for name in NAMES if name not in self.cut}
            for port in live - {source} if source in live else ():
                with suppress(OSError):
                    self._socket.sendto(frame, socket.MSG_DONTWAIT, port)


class Guest:
    def __init__(self, image, name, folder, switch, product, *, cores=2, numa=False, ports=()):
        self.name, self._folder, self._switch = name, folder, switch
        self._number = NAMES.index(name) + 1
        self._image, self._cores, self._numa = images.cached(image), cores, numa
        #: For each port of the guest that the host may call, the host's port on loopback.
        self.ports = {port: free_port() for port in (22, *ports)}
        self._qemu, self._hangs = None, 0
        for disk, backing in (("root", self._image / "root.img"), ("opt", product)):
            layer = ("-f", "qcow2", "-F", "raw", "-b", backing, self._file(f"{disk}.qcow2"))
            images.run("qemu-img", "create", "-q", *layer)

    def _file(self, name):
        return self._folder / f"{self.name}-{name}"

    def _hardware(self):
        words = f"-machine q35 -accel tcg -cpu Nehalem -m 4G -smp {self._cores}"
        if self._numa:  # two sockets, each with one core of two threads and a cache
            words += ",sockets=2,cores=1,threads=2"
            for node, cpus in enumerate(("0-1", "2-3")):
                words += f" -object memory-backend-ram,id=m{node},size=2G"
                words += f" -numa node,memdev=m{node},cpus={cpus}"
        # The kernel has NVMe built in, and so needs no initial RAM disk.
        for disk, device in (("root", "nvme,serial=root"), ("opt", "virtio-blk-pci")):
            words += f" -drive file={self._file(disk)}.qcow2,if=none,id={disk}"
            words += f" -device {device},drive={disk}"
        forwards = (f"hostfwd=tcp:127.0.0.1:{own}-:{port}" for port, own in self.ports.items())
        words += f" -netdev user,id=host,restrict=on,{','.join(forwards)}"
        words += " -device virtio-net-pci,netdev=host,mac=52:54:00:12:34:56,romfile="
        words += f" -netdev dgram,id=lan,local.type=unix,local.path={self._switch.port(self.name)}"
        words += f",remote.type=unix,remote.path={self._switch.path}"
        words += f" -device virtio-net-pci,netdev=lan,mac=52:54:00:00:00:0{self._number},romfile="
        return [*words.split(), "-device", "virtio-rng-pci"]

    def power_on(self):
        kernel = ("-kernel", self._image / "kernel", "-append")
        with self._file("console.log").open("ab") as console:
            self._console_start, self._powered_at = console.tell(), time.monotonic()
            self._qemu = subprocess.Popen(
                [
                    *("qemu-system-x86_64", "-nodefaults", "-display", "none", "-serial", "stdio"),
                    *(*self._hardware(), *kernel, f"{_KERNEL} systemd.hostname={self.name}"),
                ],
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
            )
        return self

    def await_kernel(self):
        """An emulated kernel now and then hangs before it starts any program. It is then reset."""
        while b"Welcome to" not in self._file("console.log").read_bytes()[self._console_start :]:
            assert self._qemu.poll() is None, self._file("console.log").read_text(errors="replace")
            if time.monotonic() > self._powered_at + _KERNEL_SECONDS:
                self._hangs += 1
                print(f"the kernel of {self.name} did not start, and is reset", flush=True)
                assert self._hangs < 10, self._file("console.log").read_text(errors="replace")
                self.power_off()
                self.power_on()
            time.sleep(0.5)

    def await_boot(self):
        self.await_kernel()

        def answers():
            console = self._file("console.log").read_text(errors="replace")
            assert (self._qemu.poll(), "Kernel panic" in console) == (None, False), console
            return self.succeeds("true")

        eventually(answers)
        return self

    def join_network(self):
        own = f"[Match]\nMACAddress=52:54:00:00:00:0{self._number}\n"
        own += f"[Network]\nAddress=10.1.0.{self._number}/24\n"
        self.write("/etc/systemd/network/20-lan.network", own)
        self.run("networkctl reload; sync")
        return self

    def power_off(self):
        """Cut the power: whatever the guest has not flushed is lost."""
        if self._qemu:
            self._qemu.kill()
            self._qemu.wait()
        with suppress(FileNotFoundError):
            os.unlink(self._switch.port(self.name))

    def cut_cable(self):
        self._switch.cut.add(self.name)

    def mend_cable(self):
        self._switch.cut.discard(self.name)

    @contextmanager
    def tunnels(self, ports):
        """Reach these ports of the guest's loopback. Gives the host's ports, by the same names."""
        own = {name: free_port() for name in ports}
        forwards = [f"-L127.0.0.1:{own[name]}:127.0.0.1:{port}" for name, port in ports.items()]
        program, *rest = self.ssh("sleep infinity", shares_login=False)
        with subprocess.Popen([program, "-q", *forwards, *rest], stdin=subprocess.DEVNULL) as ssh:
            try:
                yield own
            finally:
                ssh.kill()

    def reboot(self):
        before = self.run("cat /proc/sys/kernel/random/boot_id")
        self.attempt("systemctl reboot")
        eventually(lambda: self.succeeds(f"! grep -q {before} /proc/sys/kernel/random/boot_id"))

    def ssh(self, script, user="root", shares_login=True):
        options = {
            "StrictHostKeyChecking": "no",
            "UserKnownHostsFile": os.devnull,
            "LogLevel": "ERROR",
            "BatchMode": "yes",
            "ConnectTimeout": 10,
            "KexAlgorithms": "curve25519-sha256",
        }
        if shares_login:
            options |= {"ControlMaster": "auto", "ControlPersist": 600}
            options["ControlPath"] = self._file(f"{user}.ssh")
        return [
            *("ssh", "-F", os.devnull, "-i", str(images.KEY), "-p", str(self.ports[22])),
            *(f"-o{name}={value}" for name, value in options.items()),
            f"{user}@127.0.0.1",
            f"set -e; [ ! -e ~/.cluster ] || . ~/.cluster\n{script}",
        ]

    def attempt(self, script, user="root", text="", seconds=PATIENCE_SECONDS):
        command = self.ssh(script, user)
        return subprocess.run(command, input=text, capture_output=True, text=True, timeout=seconds)

    def succeeds(self, script, user="root"):
        return self.attempt(script, user).returncode == 0

    def run(self, script, user="root", **options):
        done = self.attempt(script, user, **options)
        assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"
        return done.stdout.strip()

    def write(self, path, text, user="root"):
        self.run(f"cat > {path}", user, text=text)

    def json(self, arguments, user="root"):
        command, _, rest = arguments.partition(" ")
        return json.loads(self.attempt(f"mlsched {command} --json {rest}", user).stdout or "null")

    def submit(self, script, options="", user="root"):
        """Submit a shell script, and return the job's id."""
        return self.run(f"mlsched submit {options} -- sh -c {shlex.quote(script)}", user)

    def reaches(self, job, state, user="root"):
        def settled():
            found = self.json(f"show {job}", user)
            return found and (found["state"] == state or found["finished_at"]) and found

        if state in ("succeeded", "failed", "cancelled"):  # which costs the guest less than asking
            self.attempt(f"timeout {PATIENCE_SECONDS - 20} mlsched wait {job}", user)
        found = eventually(settled)
        assert found["state"] == state, (found["message"], self.logs(job, user))
        return found

    def logs(self, job, user="root"):
        return self.attempt(f"mlsched logs {job}", user).stdout

    def output(self, script, options="", user="root", **terms):
        """Run a shell script as a job, and return what it printed."""
        return self.run(f"mlsched run {options} -- sh -c {shlex.quote(script)}", user, **terms)

    def journal(self):
        return self.run("journalctl --no-pager --unit mlsched --unit mlsched-node")
