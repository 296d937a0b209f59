"""Setting a task up: its pipes, its control folder, its confinement, and then its command."""

import fcntl
import json
import os
import select
import signal
import subprocess
from contextlib import suppress
from functools import partial

from mlsched.attach import channel
from mlsched.attach.stdio import InputSink

from . import process_tree
from .account import Account, acting_as
from .enclosure import enclose
from .feed import Feed
from .fence import Fence
from .folder import TaskFolder, open_pipe
from .isolation import Isolation
from .launch import Entrance, Launch, LaunchFailed, NodeFault
from .node_link import NodeLink
from .scratch import Scratch
from .start import start
from .workspace import Workspace

READ_BYTES = 64 * 1024
PIPE_BYTES = 1024 * 1024
#: The second is how systemd announces a shutdown to the scope of the node's jobs.
SHUTDOWN_SIGNALS = {signal.SIGTERM, signal.SIGURG}


class Setup:
    def __init__(self, launch: Launch, folder: TaskFolder) -> None:
        self._launch, self._folder = launch, folder
        self.isolation, self.scratch = Isolation(launch.cpus, 0), Scratch(launch)
        self.node: NodeLink | None = None
        self.feed: Feed | None = None
        self._entrance: Entrance | None = None
        self._attached: dict[str, subprocess.Popen[bytes]] = {}
        #: The tokens of the clients that this process answers itself, in threads.
        self.refused: set[str] = set()

    def start(self, workspace: Workspace, fence: Fence) -> subprocess.Popen[bytes] | None:
        """Start the command. None if it was called off. Raises LaunchFailed or NodeFault."""
        launch, scratch = self._launch, self.scratch
        self.isolation.pin()
        self.isolation, image = enclose(launch, self._folder.path)
        workspace.enter()
        self._make_control_folder()
        self._listen()
        source, sink = self._open_stdio()
        has_image = not image or image.fetch(self._is_called_off)
        if not (has_image and fence.enter(self._is_called_off)):
            return None
        workspace.prepare()
        scratch.make(with_shm=launch.may_mount or image is self.isolation)
        if launch.hosts and launch.may_mount:
            scratch.name_hosts(f"{self._folder.path}/hosts")
        launch = self._launch = launch._replace(env=scratch.add_variables(launch.env))
        if image:
            launch = self._launch = image.wrap(launch, scratch)
            self._entrance = image.entrance(self._folder.key)
        process = start(launch, source, self._output_sink, self.isolation, scratch, fence.locks)
        if sink and self.node:
            self.feed = Feed(sink, self.node, bool(launch.terminal))
        return process

    def attach(self, token: str) -> None:
        """Start the process that runs a further client's command, once for each token."""
        if token in self._attached or token in self.refused:
            return
        entrance = [json.dumps(self._entrance)] if self._entrance else []
        command = [*self._launch.attach_command, token, *entrance]
        launch = self._launch._replace(command=command, terminal=None)
        sink, isolation = self._output_sink, self.isolation
        try:
            _require_own_code(launch)
            self._attached[token] = start(
                launch, subprocess.DEVNULL, sink, isolation, self.scratch, is_first=False
            )
        except (LaunchFailed, NodeFault, OSError) as error:
            self._refuse(token, f"mlsched: cannot start a command in the job: {error}\n")

    def _refuse(self, token: str, message: str) -> None:
        assert self.node
        self.refused.add(token)
        link = channel.through_node(partial(self.node.connect, token.encode()))
        link.send(channel.ERROR, message.encode(errors="replace"))
        link.send(channel.EXIT, b"126")

    def close(self) -> None:
        if self.node:
            self.node.close()
        for process in self._attached.values():
            process.returncode = 0  # the supervisor has reaped it
        self.isolation.close()
        self.scratch.close()

    def _is_called_off(self, wait_seconds: float) -> bool:
        """Wait for a stop. Before the task starts, any command can only be one."""
        ready = select.select([self.commands, self.signals], [], [], wait_seconds)[0]
        return self.commands in ready or bool(set(read(self.signals)) - {signal.SIGCHLD})

    def _make_control_folder(self) -> None:
        launch = self._launch
        os.mkdir(launch.control_dir, 0o700)
        self.reports = self._own(open_pipe(f"{launch.control_dir}/reports"))
        with suppress(OSError):
            fcntl.fcntl(self.reports, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        if launch.takes_announcements:
            self.announcements = self._own(open_pipe(f"{launch.control_dir}/announcements"))
        for name, text in launch.files.items():
            made = os.open(f"{launch.control_dir}/{name}", os.O_WRONLY | os.O_CREAT, 0o700)
            with open(self._own(made), "wb") as file:
                file.write(text.encode(errors="surrogateescape"))
        self.node = NodeLink(launch, self._folder.key)
        if launch.account:
            os.chown(launch.control_dir, *launch.account[:2])

    def _own(self, descriptor: int) -> int:
        if self._launch.account:
            os.fchown(descriptor, *self._launch.account[:2])
        return descriptor

    def _listen(self) -> None:
        process_tree.adopt_orphans()
        self.commands = open_pipe(self._folder.commands)
        self.signals, signal_sink = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(signal_sink, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGHUP, *SHUTDOWN_SIGNALS):
            signal.signal(number, lambda *_: None)

    def _open_stdio(self) -> tuple[int, InputSink | None]:
        """Returns the job's input, and the end to which a client's goes."""
        launch = self._launch
        # Our own write end stays open, so the output never ends, whatever the job closes.
        self.output, self._output_sink = os.openpty() if launch.terminal else os.pipe()
        os.set_blocking(self.output, False)
        if launch.terminal:
            (keyboard := InputSink(self.output)).resize(launch.terminal)
            return self._output_sink, keyboard
        if launch.takes_input:
            source, sink = os.pipe()
            return source, InputSink(sink)
        return subprocess.DEVNULL, None


def _require_own_code(launch: Launch) -> None:
    python, *_, package = launch.attach_command[:-1]
    with acting_as(Account(*launch.account) if launch.account else None):
        for path in (python, package):
            if not os.access(path, os.R_OK, effective_ids=True):
                raise NodeFault(
                    f"its account cannot read {path}; "
                    "an admin must install mlsched where every account can"
                )


def read(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, READ_BYTES)
    except BlockingIOError:
        return b""
