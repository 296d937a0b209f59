"""`run --pty`, `top` and completion, in real terminals and shells."""

import os
import select
import shutil
import subprocess
import sys
import termios

import pytest

from mlsched.cli import completion
from mlsched.cli.parser import run_command
from mlsched.registry import COMMANDS
from tests.cluster import MLSCHED, reaches, until


class Terminal:
    def __init__(self, cluster, *arguments, program=MLSCHED):
        self.ours, self.theirs = os.openpty()
        termios.tcsetwinsize(self.ours, (30, 100))
        self.settings, self.seen = termios.tcgetattr(self.theirs), ""
        env = {k: v for k, v in cluster.env.items() if k not in ("COLUMNS", "LINES")}
        ends = dict.fromkeys(("stdin", "stdout", "stderr"), self.theirs)
        self.process = subprocess.Popen(["setsid", "--ctty", *program, *arguments], env=env, **ends)

    def expect(self, text):
        def arrived():
            while select.select([self.ours], [], [], 0)[0]:
                self.seen += os.read(self.ours, 65536).decode(errors="replace")
            return text in self.seen

        until(arrived)
        before, _, self.seen = self.seen.partition(text)
        return before

    def type(self, text):
        os.write(self.ours, text.encode())


@pytest.fixture
def terminal(cluster):
    opened = []
    yield lambda *words, **more: opened.append(Terminal(cluster, *words, **more)) or opened[-1]
    for each in opened:
        each.process.kill()
        each.process.wait()


def test_a_shell_gets_keys_ctrl_c_and_the_windows_size(terminal):
    screen = terminal("run", "--pty", "--env=PS1=ready>", "--", "bash", "--norc")
    screen.expect("ready>")
    screen.type("stty size; sh -c 'echo $((6*7)); exec sleep 600'\r")
    screen.expect("30 100")
    screen.expect("42")
    screen.type("\x03")
    screen.expect("ready>")
    termios.tcsetwinsize(screen.ours, (41, 133))
    screen.type("until [ \"$(stty size)\" = '41 133' ]; do sleep .1; done; exit 5\r")
    assert screen.process.wait(60) == 5
    assert termios.tcgetattr(screen.theirs) == screen.settings


def test_closing_the_terminal_cancels_its_job(cluster, terminal):
    screen = terminal(
        "run", "--pty", "--", "sh", "-c", "echo at $MLSCHED_JOB_ID end; exec sleep 600"
    )
    job = cluster.client.job(screen.expect(" end").rpartition("at ")[2])
    os.close(screen.ours)
    assert job.wait(60).state == "cancelled"


def test_piped_input_reaches_the_terminal_whole(cluster):
    done = subprocess.run(
        [*MLSCHED, "run", "--pty", "--", "sh", "-c", "wc -c"],
        input="0123456789\n" * 2000 + "no newline",
        env=cluster.env,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (done.returncode, done.stdout.strip()[-5:]) == (0, "22010")


def test_top_shows_names_as_text_and_gives_the_terminal_back(cluster, terminal):
    job = reaches(cluster.submit(["sleep", "600"], name="a\x1b[2Jb"), "running")
    screen = terminal("top")
    assert "CORE USE" in screen.expect("a\\x1b[2Jb")
    screen.type("q")
    screen.expect("\x1b[?1049l")
    assert screen.process.wait(60) == 0
    assert termios.tcgetattr(screen.theirs) == screen.settings
    assert job.id in cluster.run("top").stdout
    assert cluster.json("top")["jobs"][0]["id"] == job.id


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_declares_its_flags_without_running(command):
    with pytest.raises(completion._Declared):
        run_command(completion._Probe(command, "summary", []), COMMANDS[command][0])


SHELLS = {
    "bash": ("--norc", 'eval "$(mlsched completion bash)"'),
    "zsh": ("--no-rcs", 'eval "$(mlsched completion zsh)"'),
    "fish": ("--no-config", "mlsched completion fish | source"),
}


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_commands_values_and_ids(cluster, terminal, tmp_path, shell):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    job, (flag, setup) = cluster.submit(["true"], hold=True), SHELLS[shell]
    path = f"PATH={os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    screen = terminal(path, f"HOME={tmp_path}", "TERM=vt100", shell, flag, program=["env"])
    screen.type(f"{setup}; printf 'all%s\\n' set\r")
    screen.expect("allset")
    for typed, expected in ("lea", "derboard"), ("run --stop ha", "lving"), ("hold ", job.user):
        screen.type(f"mlsched {typed}\t")
        screen.expect(expected)
        screen.type("\x15")


def test_a_typed_password_reaches_no_disk(cluster, terminal):
    screen = terminal("run", "--pty", "--", "bash", "-c", 'read -sp "word?" w; echo "${#w} long"')
    screen.expect("word?")
    screen.type("hunter2hunter2\r")
    screen.expect("14 long")
    files = (path for path in cluster.home.rglob("*") if path.is_file())
    assert not [path for path in files if b"hunter2" in path.read_bytes()]
