"""Batch scripts in the styles of universities' GPU guides, on two nodes with declared GPUs."""

import os
from pathlib import Path

import pytest

from tests.cluster import LiveCluster, is_alive, printed, until

SCRIPTS = Path(__file__).parents[1] / "fixtures" / "sbatch"
#: The lines that each prints, the files that it leaves, and what `submit` must name as ignored.
EXPECTED = {
    "single_gpu": (
        ["mnist threads=2 mem=400 gpus=1"],
        ["slurm-{n}.out"],
        ["--mail-type", "--mail-user"],
    ),
    "short_options": (
        ["fine tune on 1 node"],
        ["logs/fine tune_{n}.out", "logs/fine tune_{n}.err"],
        ["-p gpu", "-A lab-42"],
    ),
    "array_of_inputs": (
        [f"{rate} of 3 up to 5" for rate in ("0.001", "0.01", "0.1")],
        [f"seeds_{{n}}_00{index}.out" for index in (1, 3, 5)],
        [],
    ),
    "scratch_disk": (["2 lines, continued"], ["*-{n}.out"], ["--account", "v100l"]),
    "task_per_gpu": (
        [f"{rank}/4 node {rank // 2} local {rank % 2} unset" for rank in range(4)],
        ["slurm-{n}.out"],
        [],
    ),
    "launcher_per_node": (["2 nodes, head 0", "devices 2"], [], ["--partition", "--constraint"]),
    "python_script": (["cifar10 2 first --second"], [], []),
    "parallel_steps": (["3 tasks", "fold a", "fold b", "fold c"], ["steps.txt"], ["--qos"]),
    "chain": (["finished", "step, 0 restarts"], [], ["a100", "--mem=1T"]),
    "other_folder": (["1 GPU"], ["../*-eval.log"], ["lscratch"]),
}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    home = tmp_path_factory.mktemp("sbatch") / "home"
    cluster = LiveCluster(home).up("--nodes=2", "--cpus=4", "--gpus=2")
    yield cluster
    cluster.close()
    assert "Traceback" not in cluster.daemon_logs()


def submit(lab, folder, text, *arguments):
    folder.mkdir(exist_ok=True)
    (folder / "job.sh").write_bytes(text.encode())
    done = lab.run("submit", "job.sh", *arguments, cwd=folder)
    return lab.client.job(done.stdout.strip()), done.stderr


@pytest.mark.parametrize("name", EXPECTED)
def test_a_script_runs_unchanged_also_from_windows(lab, tmp_path, name):
    text, (lines, files, ignored) = (SCRIPTS / f"{name}.sbatch").read_text(), EXPECTED[name]
    for place, saved in enumerate((text, "\ufeff" + text.replace("\n", "\r\n"))):
        folder = tmp_path / str(place)
        job, said = submit(lab, folder, saved, "first", "--", "--second")
        assert job.wait(60).state == "succeeded", job.logs()
        results = [line for line in job.logs().split("\n") if line.startswith("result ")]
        assert sorted(line.removeprefix("result ") for line in results) == lines
        for pattern in files:
            (path,) = folder.glob(pattern.format(n=lab.json("show", job.id)["slurm_id"]))
            assert ("a warning" if path.suffix == ".err" else "result") in path.read_text()
        notes = [line for line in said.splitlines() if "ignored" in line]
        assert len(notes) == len(ignored)
        assert all(any(word in note for note in notes) for word in ignored)
    if name == "python_script":
        assert [point["loss"] for point in job.metrics()] == [1, 0.5, 0.333]
    if name == "scratch_disk":
        assert not os.path.exists((folder / "scratch-path").read_text().strip())


def test_dependencies_exit_codes_and_secrets(lab, tmp_path):
    head = "#!/bin/bash\n#SBATCH -J link\n"
    first, _ = submit(lab, tmp_path, head + "#SBATCH -H\nKEY=hunter2\nsrun sh -c 'exit 7'\n")
    number = lab.json("show", first.id)["slurm_id"]
    kinds = [f"afterok:{number}", f"afterany:{number}", f"afternotok:{number}", "singleton"]
    later = [submit(lab, tmp_path, f"{head}#SBATCH -d {kind}\ntrue\n")[0] for kind in kinds]
    assert {job.refresh().state for job in later} == {"queued"}
    assert b"hunter2" not in b"".join(lab.redis.hvals("mlsched:public:jobs"))
    assert first.release().wait(60).exit_code == 7
    assert [job.wait(60).state for job in later] == ["failed", *["succeeded"] * 3]


def test_a_cancel_ends_the_tasks_on_every_node(lab, tmp_path):
    text = "#!/bin/bash\n#SBATCH -N 2 -c 3\nsrun sh -c 'echo $$ $MLSCHED_NODE; exec sleep 600'\n"
    job, _ = submit(lab, tmp_path, text)
    until(lambda: job.logs().count("\n") == 2)
    pids, nodes = zip(*(line.split() for line in job.logs().splitlines()), strict=True)
    assert len(set(nodes)) == 2
    assert job.cancel().wait(60).state == "cancelled"
    assert not any(map(is_alive, pids))
    assert list(lab.home.glob("nodes/*/*/tasks/*/control")) == []


def test_a_remote_tasks_failure_is_sruns_and_can_end_the_rest(lab, tmp_path):
    command = "srun -K sh -c '[ $SLURM_PROCID = 1 ] && exit 3; exec sleep 600'"
    job, _ = submit(
        lab, tmp_path, f"#!/bin/bash\n#SBATCH --nodes=2\n{command}\necho got $?\nsrun nope\n"
    )
    assert job.wait(60).exit_code == 2
    assert "nope" in printed(job, "got 3")


def test_flags_and_a_sweeps_values_reach_the_script(lab, tmp_path):
    (tmp_path / "sub").mkdir()
    step = "srun -D sub --export=ALL,LR={lr} sh -c 'echo $LR $SLURM_CPUS_PER_TASK ${PWD##*/}'"
    text = f"#!/bin/bash -u\n#SBATCH -c 4 -o {{lr}}.txt\n: $SLURM_SUBMIT_HOST\n{step}\n"
    job, _ = submit(lab, tmp_path, text, "--cpus=1", "--sweep=lr=1,2")
    assert job.wait(60).state == "succeeded", job.logs()
    assert [(tmp_path / f"{lr}.txt").read_text() for lr in "12"] == ["1 1 sub\n", "2 1 sub\n"]


def test_habits_from_slurm_get_a_hint(lab, tmp_path):
    (tmp_path / "a.sbatch").write_text("#!/bin/sh\n#SBATCH -c 2\ntrue\n")
    assert "drop that" in lab.run("submit", "--", "./a.sbatch", cwd=tmp_path).stderr
    assert "mean --gpus?" in lab.run("submit", "--gres=gpu:1", "a.sbatch", status=2).stderr


def test_more_ranks_than_cards_are_refused_although_their_memory_would_fit(lab):
    refused = lab.run("submit", "--workers=5", "--gpu-mem=1M", "--cpus=1", "--", "true", status=2)
    assert "hold 4 workers" in refused.stderr


@pytest.mark.parametrize(("asked", "tasks"), [("", "none"), ("-n 2", "2"), ("-N 1", "none")])
def test_a_script_has_a_number_of_tasks_only_if_it_asks_for_one(lab, tmp_path, asked, tasks):
    text = f"#!/bin/sh\n#SBATCH --gres=gpu:2 {asked}\necho ${{SLURM_NTASKS:-none}}; srun true"
    job, _ = submit(lab, tmp_path, text)
    assert (job.wait(60).state, job.logs()) == ("succeeded", f"{tasks}\n")


def test_slurm_ids_differ_between_users_and_between_arrays(make_cluster, tmp_path):
    cluster = make_cluster().up("--cpus=2", "--gpus=0", "--trust-all")
    (tmp_path / "job.sbatch").write_text("#!/bin/sh\necho $SLURM_JOB_ID")
    numbers = []
    for name in ("ann", "bob"):
        url = cluster.run("user", "add", name).stdout.strip()
        for shape in ((), ("--array=0-1",)):
            job = cluster.json("submit", f"--url={url}", "--hold", *shape, tmp_path / "job.sbatch")
            shown = until(lambda job=job: (s := cluster.json("show", job["id"]))["slurm_id"] and s)
            numbers += [each["slurm_id"] for each in (shown, *shown.get("jobs", ()))]
    assert len(set(numbers)) == len(numbers) == 8
