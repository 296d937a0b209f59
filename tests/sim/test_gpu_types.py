"""Types of GPU in the simulator, Sia's rules, and cold starts."""

import csv
import shutil

import pytest

from mlsched.sim.readers import read_trace
from mlsched.sim.trace import set_preemptible
from tests.sim.runs import SAMPLES, command, jcts, run

HISTORY = """record,id,submitted_at,run_seconds,cpus,gpus,mem_mib,cards,gpu_speeds,gpu_types
node,n1,,,4,1,9000,"[[""Tesla T4"", 15000]]",,
job,a,0,900,1,1,,,"{""Tesla T4"": 1, ""NVIDIA A10"": 3}",
job,b,9000,900,1,1,,,"{""Tesla T4"": 1}",
job,c,20000,900,1,1,,,"{""Tesla T4"": 1}",t4
"""


def per_job(capsys, tmp_path, *arguments):
    command(capsys, *arguments, "--per-job", tmp_path / "jobs.csv")
    with (tmp_path / "jobs.csv").open() as file:
        return {r["name"]: (float(r["jct"]), r["gpu_type"]) for r in csv.DictReader(file)}


def test_other_cards_run_a_history_at_its_measured_or_a_guessed_speed(capsys, tmp_path):
    (past := tmp_path / "past.csv").write_text(HISTORY)
    assert per_job(capsys, tmp_path, past) == dict.fromkeys("abc", (900, "Tesla T4"))
    assert per_job(capsys, tmp_path, past, "--cluster=1x1:A10") == {
        "a": (300, "A10"),
        "b": (450, "A10"),
    }
    assert jcts(read_trace(past), "+1x1:v100, 1x1", "fifo") == pytest.approx(
        [900 / 3.3, 900 / 2.2, 900]
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (": 3}", ": 0}", "gpu_speeds"),
        ("15000]]", "15000], []]", "cards"),
        ("4,1,9000", "4,2,9000", "lists 1"),
    ],
)
def test_bad_types_in_a_history_are_named(capsys, tmp_path, old, new, message):
    (past := tmp_path / "past.csv").write_text(HISTORY.replace(old, new))
    assert message in command(capsys, past, status=2)


def test_alibabas_pods_get_the_types_that_they_list(capsys, tmp_path):
    (nodes := tmp_path / "nodes.csv").write_text(
        "cpu_milli,memory_mib,gpu,model\n8000,9000,1,T4\n8000,9000,1,V100M32\n8000,9000,0,\n"
    )
    (pods := tmp_path / "pods.csv").write_text(
        "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,creation_time,deletion_time\n"
        "a,1000,10,1,1000,V100M16|V100M32,0,50\nb,1000,10,1,1000,V100M32,0,50\nc,1000,10,1,1000,G2,0,50\n"
    )
    assert per_job(capsys, tmp_path, pods, "--cluster", nodes) == {
        "a": (50, "V100M32"),
        "b": (100, "V100M32"),
    }
    assert command(capsys, pods, "--cluster=3x1")[0]["avg_jct"] == 50


@pytest.fixture
def sia(tmp_path):
    """The toy application, on a slow type and on one that is twice as fast."""
    toy = shutil.copytree(SAMPLES / "traces/toy", tmp_path / "traces/toy")
    with (toy / "placements.csv").open() as file:
        rows = list(csv.DictReader(file))
    for name, times in ("old", 1), ("new", 2):
        with (toy / f"placements-{name}.csv").open("w") as file:
            (writer := csv.DictWriter(file, rows[0])).writeheader()
            writer.writerows(
                r | {k: float(r[k]) / times for k in ("step_time", "sync_time")} for r in rows
            )
    (toy / "placements.csv").unlink()
    (tmp_path / "cluster.csv").write_text(
        "type,gpu,nodes,gpus_per_node\nold,T4 16 GB,1,2\nnew,A100 40 GB,1,2\n"
    )
    (tmp_path / "applications.csv").write_text("application,restart_seconds,slowdown\ntoy,7,3\n")
    (tmp_path / "load").mkdir()
    (tmp_path / "load/w.csv").write_text(
        "name,time,application,num_replicas,batch_size\nj,10,toy,1,16\n"
    )
    return tmp_path


def test_sias_rounds_restarts_and_slowdown_apply(capsys, sia):
    (sia / "plain.csv").write_text((sia / "load/w.csv").read_text())
    (plain,) = jcts(read_trace(sia / "plain.csv", SAMPLES / "traces"), "1x1", "fifo")
    given = (sia / "load/w.csv", "--policy=fifo", "--profiles", sia / "traces", "--cluster")
    assert command(capsys, *given, sia / "cluster.csv")[0]["avg_jct"] == pytest.approx(
        50 + 7 + 3 * plain
    )
    assert command(capsys, *given, "1x1:a100", "--round=0")[0]["avg_jct"] == pytest.approx(
        7 + 1.5 * plain
    )


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("applications.csv", "application,restart_seconds,slowdown\nother,1,1\n", "has no 'toy'"),
        ("cluster.csv", "type,gpu,nodes,gpus_per_node\nnone,T4,1,2\n", "placements-none.csv"),
        ("cluster.csv", "type,gpu,nodes,gpus_per_node\nold,T4,1,2\nnew,T4,1,2\n", "two types"),
    ],
)
def test_what_a_sia_workload_lacks_is_named(capsys, sia, name, text, message):
    (sia / name).write_text(text)
    assert message in command(capsys, sia / "load/w.csv", status=2)


def test_in_a_cold_run_a_job_is_no_wiser_for_those_before_it(tmp_path):
    """After many short jobs of one family and long ones of another, one of each waits."""
    earlier = [(n, 1000 * n, *(("short", 10), ("long", 900))[n % 2]) for n in range(20)]
    last = [(20, 30_000, "first", 100), (21, 30_001, "long", 900), (22, 30_002, "short", 10)]
    lines = (f"{name},1,{at},{model},{seconds}\n" for name, at, model, seconds in (*earlier, *last))
    (path := tmp_path / "t.csv").write_text(
        "job_id,num_gpu,submit_time,model_name,duration\n" + "".join(lines)
    )
    set_preemptible(trace := read_trace(path), 0)
    for is_cold, expected in (False, ["22", "21"]), (True, ["21", "22"]):
        ended = [job.name for job in run(trace, "1x1", "auto", is_cold=is_cold).jobs]
        assert [name for name in ended if name in ("21", "22")] == expected
