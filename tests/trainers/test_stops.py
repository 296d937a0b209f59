"""A stop reaches the process that trains, costs no model, and publishes only finished work."""

import shlex
import sys

import pytest

from tests.cluster import printed, reaches, until

#: Its loss is at its target at once. It trains until the file `enough` exists, and then saves.
TRAINER = """
import os, signal, sys, time
how, stopping = sys.argv[1], []
if how in ("handles", "handles-late"):
    signal.signal(signal.SIGTERM, lambda *_: stopping.append(how == "handles"))
if how == "ignores":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
if how == "asks":
    import mlsched
step = 0
while not (os.path.exists("enough") or any(stopping) or (how == "asks" and mlsched.should_stop())):
    print("step", step := step + 1, "loss 0.5")
    for name in sys.argv[2:]:
        with open(os.path.expandvars(name), "w") as file:
            file.write("first half, "); file.flush(); time.sleep(0.01); file.write("second half")
    time.sleep(0.02)
print("saving")
time.sleep(0.3)
print("still saving")
open("final", "w").close()
"""
RULE = {"stop": "target", "target": 1}
TRAIN = f"{shlex.quote(sys.executable)} train.py"
WRAPPERS = [
    "{} && touch published",
    "set -o pipefail; {} 2>&1 | tee log && touch published",
    "trap 'touch trapped' TERM; {} && touch published",
    "trap 'kill $!; touch trapped' TERM; {} & wait $! && touch published",
    "set -e; timeout 600 sh -c '{}; exit $?'; touch published",
]


@pytest.fixture
def submit(cluster, tmp_path):
    (tmp_path / "train.py").write_text(TRAINER)
    return lambda script, **options: cluster.submit(["bash", "-c", script], cwd=tmp_path, **options)


def made(folder):
    return {"final", "published", "trapped"}.intersection(path.name for path in folder.iterdir())


@pytest.mark.parametrize(
    "arguments",
    ["never", "ignores", "never train.log events.out.tfevents.1 $MLSCHED_CHECKPOINT_DIR/log.txt"],
)
def test_a_script_that_saves_only_at_its_end_runs_on(cluster, submit, tmp_path, arguments):
    job = submit(f"{TRAIN} {arguments}", **RULE)
    neighbour = submit(f"{TRAIN} never model.pt")
    until(lambda: len(job.metrics()) > 60 and job.why()["stop_withheld"])
    assert "nothing shows that it saves" in cluster.run("status").stdout
    assert "--stop-unsaved" in cluster.run("why", job.id).stdout
    neighbour.cancel().wait(60)
    (tmp_path / "enough").touch()
    assert (job.wait(60).state, job.reason, made(tmp_path)) == ("succeeded", None, {"final"})


@pytest.mark.parametrize("how", ["asks", "handles"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_an_early_stop_reaches_the_trainer_and_lets_the_rest_run(submit, tmp_path, wrapper, how):
    job = submit(wrapper.format(f"{TRAIN} {how}"), grace="0.1s", **RULE).wait(60)
    assert (job.state, job.reason, job.exit_code) == ("succeeded", "target", 0)
    assert made(tmp_path) == {"final", "published"}
    assert job.logs().endswith("still saving\n")


@pytest.mark.parametrize("how", ["asks", "handles"])
@pytest.mark.parametrize("wrapper", [*WRAPPERS, "{}; touch published"])
def test_a_time_limit_lets_it_save_and_never_publish(submit, tmp_path, wrapper, how):
    job = submit(wrapper.format(f"{TRAIN} {how}"), time="2s", grace="60s").wait(60)
    assert (job.state, job.reason) == ("failed", "time_limit")
    assert f"mlsched rerun {job.id} --resume --time" in job.message
    assert made(tmp_path) == {"final", *["trapped"] * ("trap" in wrapper)}
    assert job.logs().count("still saving\n") == 1


def test_a_program_that_runs_the_trainer_does_not_go_on_either(submit, tmp_path):
    command = [sys.executable, "train.py", "asks"]
    driver = f"import subprocess; subprocess.run({command!r}, check=True); open('published', 'w')"
    job = submit(shlex.join([sys.executable, "-c", driver]), time="2s").wait(60)
    assert (job.reason, made(tmp_path)) == ("time_limit", {"final"})


@pytest.mark.parametrize(
    "place", ["model.pt", "$MLSCHED_CHECKPOINT_DIR/latest", "{}/out/last.ckpt"]
)
def test_a_job_that_has_written_a_checkpoint_is_stopped_between_two(
    submit, tmp_path, tmp_path_factory, place
):
    (elsewhere := tmp_path_factory.mktemp("elsewhere") / "out").mkdir()
    place = place.format(elsewhere.parent)
    job = submit(f"{TRAIN} never {place} && cp {place} published", **RULE).wait(60)
    assert (job.state, job.reason, job.exit_code) == ("succeeded", "target", 0)
    assert (tmp_path / "published").read_text() == "first half, second half"


def test_the_waiver_ends_a_job_that_never_saves(submit, tmp_path):
    job = submit(f"{TRAIN} never", stop_unsaved=True, **RULE).wait(60)
    assert (job.state, job.reason, made(tmp_path)) == ("succeeded", "target", set())


def test_a_handler_that_trains_on_is_killed_only_if_it_has_a_checkpoint(submit, tmp_path):
    unsaved = submit(f"{TRAIN} handles-late", grace="0.1s", **RULE)
    until(lambda: len(unsaved.metrics()) > 100)
    saved = submit(f"{TRAIN} handles-late model.pt", grace="2s", **RULE).wait(60)
    assert (saved.state, saved.reason, saved.exit_code) == ("succeeded", "target", 137)
    reaches(unsaved, "running")
    (tmp_path / "enough").touch()
    assert (unsaved.wait(60).state, made(tmp_path)) == ("succeeded", {"final"})


def test_a_failure_after_an_early_stop_fails_the_job(submit):
    job = submit(f"{TRAIN} handles && exit 4", **RULE).wait(60)
    assert (job.state, job.reason, job.exit_code) == ("failed", "exit_code", 4)


def test_a_trainer_that_cannot_exit_with_0_says_what_did_not_run(submit, tmp_path):
    job = submit(f"MLSCHED_HOOKS=off {TRAIN} never model.pt && touch published", **RULE).wait(60)
    assert (job.state, job.exit_code, made(tmp_path)) == ("succeeded", 143, set())
    assert "&&" in job.message


def test_a_trap_that_knows_how_to_make_it_save_gets_its_turn(submit, tmp_path):
    job = submit(f"trap 'touch enough; wait' TERM; {TRAIN} never & wait", grace="60s")
    printed(job, "step 3")
    assert (job.cancel().wait(60).state, made(tmp_path)) == ("cancelled", {"final"})


def test_the_next_fold_of_a_loop_that_asks_trains_afresh(submit, tmp_path):
    (tmp_path / "folds.py").write_text(
        "import mlsched, time\n"
        "for steps in (10**6, 20):\n"
        "    for step in range(1, steps + 1):\n"
        "        mlsched.report(step=step, loss=0.5 + 3 / step); time.sleep(0.01)\n"
        "        if mlsched.should_stop(): break\n"
        "    print(step == steps)\n"
    )
    job = submit(f"{sys.executable} folds.py", **RULE).wait(60)
    assert (job.reason, job.logs()) == ("target", "False\nTrue\n")


@pytest.mark.parametrize("arguments", ["handles", "never model.pt"])
def test_an_early_stop_under_torchrun_is_a_success(isolated, tmp_path, arguments):
    (tmp_path / "train.py").write_text(TRAINER)
    torchrun = f"{sys.executable} -m torch.distributed.run --nproc-per-node=2"
    script = f"{torchrun} train.py {arguments} && touch published"
    job = isolated().submit(["sh", "-c", script], cwd=tmp_path, **RULE).wait(120)
    assert (job.state, job.reason, job.exit_code) == ("succeeded", "target", 0)
    assert "published" in made(tmp_path)


def test_torchrun_hides_no_lack_of_memory_and_its_ranks_share_the_cores(isolated, tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, time\n"
        "names = 'OMP_NUM_THREADS', 'MKL_NUM_THREADS', 'TORCH_ELASTIC_SHUTDOWN_TIMEOUT'\n"
        "os.write(1, ' '.join(map(os.environ.get, names)).encode() + b'\\n')\n"
        "bytearray(2**60) if os.environ['RANK'] == '1' else time.sleep(600)\n"
    )
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "train.py"]
    job = isolated("--cpus=2").submit(command, cwd=tmp_path, cpus=2, grace="5m").wait(120)
    assert (job.state, job.reason) == ("failed", "out_of_memory")
    assert "1 1 305\n" in job.logs()


def test_a_shell_loop_that_saves_beside_itself_is_stopped(submit):
    loop = (
        "for i in $(seq 9999); do echo step $i loss 0.5; echo weights > model.pt; sleep 0.05; done"
    )
    assert submit(loop, **RULE).wait(60).reason == "target"


def test_a_sweeps_losers_are_stopped_although_they_never_save(submit):
    loop = "for i in 1 2 3; do echo step $i loss {v}; sleep 0.05; done; [ {v} = 1.5 ] || sleep 600"
    sweep = submit(loop, sweep="v=1.5,2.5", array="%1", sweep_seed=0, stop="halving", steps=9)
    assert {job.parameters["v"]: job.reason for job in sweep.wait(60).jobs()} == {
        "1.5": None,
        "2.5": "halved",
    }


def test_a_save_that_begins_before_python_hears_of_the_stop_is_finished(submit, tmp_path):
    late = """
import signal, time
stop, step = {signal.SIGRTMIN + 7}, 0
signal.pthread_sigmask(signal.SIG_BLOCK, stop)  # as in a long call into a library
while not signal.sigpending():
    print("step", step := step + 1, "loss 0.5"); time.sleep(0.05)
with open("model.pt", "w") as file:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, stop); time.sleep(0.2); file.write("whole")
time.sleep(600)
"""
    job = submit(shlex.join([sys.executable, "-c", late]), stop_unsaved=True, **RULE).wait(60)
    assert (job.reason, job.exit_code) == ("target", 0)
    assert (tmp_path / "model.pt").read_text() == "whole"
