import pytest

from mlsched.model.job import State, Usage
from mlsched.model.members import Roster
from mlsched.model.node import CpuSlot, ForeignProcess, GpuReading
from mlsched.model.plan import Obstacle
from mlsched.scheduling.reasons import describe_wait, impossible
from tests.scenario import Scenario, job_spec, node_spec

#: Two sockets of two cores with two threads each, numbered as Linux does: siblings are 4 apart.
TWO_SOCKETS = [
    CpuSlot(core + 4 * thread, core, core // 2) for core in range(4) for thread in range(2)
]


def task(job):
    return job.attempt.tasks[0]


def test_siblings_and_numa_nodes_stay_together():
    story = Scenario(node_spec(cpus=TWO_SOCKETS))
    one, two, four, last = (story.submit(cpus=n) for n in (1, 2, 4, 1))
    assert [task(job).cpus for job in (one, two, four, last)] == [(0,), (1, 5), (2, 3, 6, 7), (4,)]


def test_an_oversubscribed_node_uses_each_cpu_once_before_any_twice():
    story = Scenario(node_spec(cpus=[CpuSlot(cpu, cpu) for cpu in (0, 1, 0, 1)]))
    assert [task(story.submit()).cpus for _ in range(2)] == [(0,), (1,)]
    assert task(story.submit(cpus=2)).cpus == (0, 1)


def test_a_gpu_job_gets_its_share_of_the_cores():
    story = Scenario(node_spec(cpus=32, gpus=4))
    assert len(task(story.submit(gpus=2)).cpus) == 16
    assert len(task(story.submit(gpu_mem="4G")).cpus) == 2


def test_a_gpu_does_not_idle_because_a_small_job_has_one_core():
    story = Scenario(node_spec(cpus=8, gpus=1))
    story.submit()
    assert len(task(story.submit(gpus=1)).cpus) == 7


def test_memory_is_booked():
    story = Scenario(node_spec(cpus=2, mem_mib=1000))
    story.submit(mem="600M")
    assert story.wait_of(story.submit(mem="600M")).obstacles == {Obstacle.MEMORY: 1}


def test_declared_gpu_memory_is_booked_before_any_is_used():
    story = Scenario(node_spec(cpus=8, gpus=1))
    jobs = [story.submit(gpu_mem="6G", cpus=1) for _ in range(3)]
    assert [job.state for job in jobs] == [State.RUNNING, State.RUNNING, State.QUEUED]


def test_fractions_are_not_summed_across_cards():
    story = Scenario(node_spec(cpus=8, gpus=2))
    jobs = [story.submit(gpu_mem="10G", cpus=1) for _ in range(3)]
    assert [task(job).gpus for job in jobs[:2]] == [(0,), (1,)]
    assert story.wait_of(jobs[2]).obstacles == {Obstacle.GPU_MEMORY: 1}


def test_a_job_that_uses_more_than_it_booked_counts_with_what_it_uses():
    story = Scenario(node_spec(cpus=8, gpus=1))
    greedy = story.submit(gpu_mem="2G", cpus=1)
    story.measure(tasks={task(greedy).key: Usage(gpu_mem_mib={"GPU-n1-0": 13_000})})
    assert story.submit(gpu_mem="4G", cpus=1).state is State.QUEUED


def test_shared_jobs_fill_one_card_and_leave_the_other_whole():
    story = Scenario(node_spec(cpus=8, gpus=2))
    shared = [story.submit(gpu_mem="4G", cpus=1) for _ in range(3)]
    assert {task(job).gpus for job in shared} == {(0,)}
    assert task(story.submit(gpus=1, cpus=1)).gpus == (1,)


def test_a_gpu_in_use_outside_the_queue_is_avoided():
    story = Scenario(node_spec(cpus=8, gpus=2))
    taken = GpuReading(9000, 9000, foreign=(ForeignProcess(7, "bob", "python", 9000),))
    story.measure(gpus={"GPU-n1-0": taken})
    first, second = story.submit(gpus=1), story.submit(gpus=1)
    assert task(first).gpus == (1,)
    assert "outside the queue" in describe_wait(second.id, story.wait_of(second))
    story.measure()
    assert task(second).gpus == (0,)


def test_labels_choose_the_node():
    story = Scenario(node_spec("n1"), node_spec("n2", labels={"gpu": "a100"}), node_spec("n3"))
    assert task(story.submit(require={"gpu": "a100"})).allocation.node == "n2"
    assert task(story.submit(require={"node": "n3"})).allocation.node == "n3"


def test_cpu_jobs_keep_off_a_node_with_idle_gpus():
    story = Scenario(node_spec("a", cpus=2, gpus=2), node_spec("b", cpus=8))
    assert task(story.submit()).allocation.node == "b"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpus": 16}, "asks for 16 GPUs on one node; the largest node has 8"),
        ({"cpus": 100}, "asks for 100 cores on one node; the largest node has 64"),
        ({"mem": "1T"}, "the largest node has 62.5G"),
        ({"gpu_mem": "40G"}, "the largest GPU has 16G"),
        ({"require": {"gpu": "h100"}}, "requires gpu=h100; the nodes have gpu=a100"),
        ({"gpus": 8, "cpus": 64}, "no single node has 8 GPUs, 64 cores"),
    ],
)
def test_an_impossible_request_is_told_what_exists(options, message):
    nodes = [node_spec("a", cpus=8, gpus=8, labels={"gpu": "a100"}), node_spec("b", cpus=64)]
    assert message in impossible(job_spec(**options), "ann", nodes, Roster())
    assert impossible(job_spec(gpus=8), "ann", nodes, Roster()) is None
