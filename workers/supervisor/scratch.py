"""An attempt's own TMPDIR and /dev/shm. Its tasks on one machine share them, as NCCL needs."""

import fcntl
import os
import re
import stat
import subprocess
from contextlib import suppress

from . import mounts
from .account import Account, acting_as
from .folder import read_bytes
from .launch import Launch
from .shm_leftovers import SHM, Leftovers

PREFIX = "mlsched-"
_HOSTS = "/etc/hosts"
#: What is in /dev/shm before a job, and is a folder or at least this large, is taken for its data.
_DATA_BYTES, _MOST_SHOWN = 1 << 20, 100


def without_scratch(path: str) -> str:
    """For an attempt's own TMPDIR, the folder that it is in. Any other path stays as it is."""
    return re.sub(rf"/{PREFIX}[0-9a-f]{{10}}/?$", "", path)


def _open_folder(path: str) -> int:
    return os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)


def _join(path: str) -> int:
    """Make a folder or find it, and return a descriptor that holds a shared lock on it."""
    while True:
        with suppress(FileExistsError):
            os.mkdir(path, 0o700)
        try:
            folder = _open_folder(path)
        except FileNotFoundError:
            continue
        if (found := os.fstat(folder)).st_uid != os.geteuid():
            os.close(folder)
            raise PermissionError(f"{path} belongs to someone else")
        with suppress(OSError):  # not every file system has locks
            fcntl.flock(folder, fcntl.LOCK_SH)
        with suppress(FileNotFoundError):  # another task may just have removed it
            if os.path.samestat(found, os.lstat(path)):
                return folder
        os.close(folder)


def _remove(path: str) -> None:
    with suppress(OSError):
        os.rmdir(f"{path}/shm")
    try:
        os.rmdir(path)
    except OSError:  # unlike `shutil.rmtree`, `rm` manages any depth, and keeps out of mounts
        if os.geteuid():
            subprocess.run(["chmod", "-R", "u+rwX", path], stderr=subprocess.DEVNULL)
        subprocess.run(["rm", "-rf", "--one-file-system", path], stderr=subprocess.DEVNULL)


def remove_unless_used(path: str) -> None:
    with suppress(OSError):
        folder = _open_folder(path)
        try:
            try:
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return
            except OSError:
                pass
            _remove(path)
        finally:
            os.close(folder)


def candidates(launch: Launch) -> list[str]:
    """Every folder that the task may make, for whoever cleans up after a killed supervisor."""
    return [*(f"{p}/{launch.scratch}" for p in launch.tmp_parents), f"{SHM}/{launch.scratch}-shm"]


class Scratch:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._account = Account(*launch.account) if launch.account else None
        self._joined: list[tuple[str, int, Account | None]] = []
        self._leftovers: Leftovers | None = None
        self.tmp: str | None = None
        #: The folder that the task sees as /dev/shm.
        self.shm: str | None = None
        self._hosts_file: str | None = None
        #: The mount namespace that `enter` has left.
        self._before: int | None = None

    def _make(self, path: str, account: Account | None) -> str | None:
        with suppress(OSError), acting_as(account):
            self._joined.append((path, _join(path), account))
            return path
        return None

    def make(self, with_shm: bool) -> None:
        """The job can do without either, so a failure leaves it the machine's."""
        *tmps, for_shm = candidates(self._launch)
        self.tmp = next(filter(None, (self._make(path, self._account) for path in tmps)), None)
        if with_shm and (outer := self._make(for_shm, None)):
            with suppress(OSError):
                os.makedirs(f"{outer}/shm", exist_ok=True)
                os.chmod(f"{outer}/shm", 0o1777)
                self.shm = f"{outer}/shm"
        if not self.shm:
            self._leftovers = Leftovers()

    def name_hosts(self, path: str) -> None:
        """Write the file that the task will see as /etc/hosts, in which its nodes have names."""
        hosts = {name.encode(): address.encode() for name, address in self._launch.hosts.items()}
        with suppress(OSError), open(path, "wb") as file:
            # Each name gets one address, or `hostname -i` would print several.
            for line in read_bytes(_HOSTS).splitlines():
                words = [word for word in line.partition(b"#")[0].split() if word not in hosts]
                if len(words) > 1:
                    file.write(b" ".join(words) + b"\n")
            file.writelines(b"%b %b\n" % (address, name) for name, address in hosts.items())
            os.fchmod(file.fileno(), 0o644)
            self._hosts_file = path

    def add_variables(self, variables: dict[str, str]) -> dict[str, str]:
        if not self.tmp:
            return variables
        # torch.compile's cache stays where it would be, so that later jobs need not compile again.
        user = variables.get("LOGNAME") or variables.get("USER")
        cache = f"{os.path.dirname(self.tmp)}/torchinductor_{user}"
        kept = {"TORCHINDUCTOR_CACHE_DIR": cache} if user and not self._launch.container else {}
        return kept | variables | {"TMPDIR": self.tmp}

    def enter(self) -> None:
        """Give this thread mounts of its own, in which /dev/shm is the attempt's folder."""
        if self.shm:
            self._before = mounts.open_namespace()
            mounts.enter_own_namespace()
            for name in self._data():
                with suppress(OSError):
                    self._show(name, f"{self.shm}/{name}")
            mounts.bind(self.shm, SHM)
            if self._hosts_file:
                with suppress(OSError):
                    mounts.bind(self._hosts_file, _HOSTS)

    def leave(self) -> None:
        if (before := self._before) is not None:
            self._before = None
            mounts.return_to(before)
            os.close(before)

    def _data(self) -> list[str]:
        sizes = {}
        with os.scandir(SHM) as entries, acting_as(self._account):
            for entry in (
                e for e in entries if e.path == self.tmp or not e.name.startswith(PREFIX)
            ):
                with suppress(OSError):
                    found = entry.stat(follow_symlinks=False)
                    if os.access(entry, os.R_OK, effective_ids=True):
                        sizes[entry.name] = (
                            1 << 60 if stat.S_ISDIR(found.st_mode) else found.st_size
                        )
        large = (name for name, size in sizes.items() if size >= _DATA_BYTES)
        return sorted(large, key=sizes.__getitem__, reverse=True)[:_MOST_SHOWN]

    def _show(self, name: str, target: str) -> None:
        """Users can write to both folders, so no link may be followed in either."""
        source = os.open(f"{SHM}/{name}", os.O_PATH | os.O_NOFOLLOW)
        kind = stat.S_IFMT(os.fstat(source).st_mode)
        with suppress(FileExistsError):
            os.mkdir(target) if kind == stat.S_IFDIR else os.mknod(target)
        place = os.open(target, os.O_PATH | os.O_NOFOLLOW)
        if kind == stat.S_IFMT(os.fstat(place).st_mode) != stat.S_IFLNK:
            mounts.bind(mounts.path_of(source), mounts.path_of(place))
        os.close(source)
        os.close(place)

    def watch(self, pids: list[int]) -> None:
        if self._leftovers:
            self._leftovers.note(pids)

    def close(self) -> None:
        for path, lock, account in self._joined:
            os.close(lock)
            with acting_as(account):
                remove_unless_used(path)
        if self._leftovers:
            self._leftovers.remove()
