import pytest

from mlsched.errors import BadInput
from mlsched.model import events
from mlsched.model.job import Outcome, Reason, State
from tests.scenario import Scenario, falling, flattened, job_spec, node_spec


def two_nodes(**settings):
    return Scenario(node_spec("a", storage="a"), node_spec("b", storage="b"), **settings)


def test_no_task_starts_until_every_node_is_ready_and_then_it_is_rolled_back():
    story = two_nodes()
    story.silent.add("b")
    job = story.submit(workers=2)
    assert job.attempt.at_barrier
    assert not any(task.site for task in job.attempt.tasks)
    story.join(node_spec("c"))
    story.send(events.NodeDrained("b", "away"), "admin")
    story.after(21)
    assert (job.state, len(job.attempts)) == (State.RUNNING, 1)
    assert [task.allocation.node for task in job.attempt.tasks] == ["a", "c"]


def test_a_node_that_declines_costs_a_gang_nothing():
    story = two_nodes()
    story.broken.add("b")
    job = story.submit(workers=2)
    assert (job.state, job.attempts) == (State.QUEUED, [])


def test_once_a_rank_has_run_a_gang_is_not_started_again_unasked():
    story = two_nodes()
    story.silent.add("b")
    job = story.submit(workers=2)
    story.send(events.TaskReady((late := job.attempt.tasks[1]).key), "b")
    story.after(81)
    story.end(job, job.attempt.stop, 143, rank=0)
    story.send(events.TaskEnded(late.key, 0, Outcome(None, Reason.DECLINED)), "b")
    assert (job.state, job.reason) == (State.FAILED, Reason.LAUNCH_FAILED)
    assert job.message == "rank 1 on b: did not start"


def test_the_first_rank_to_fail_is_the_cause_even_if_its_news_comes_later():
    story = two_nodes()
    job = story.submit(workers=2)
    story.after(5)
    story.end(job, Reason.EXIT_CODE, 1, rank=0, message="exited with status 1")
    assert job.attempt.stop is Reason.PEER_FAILED
    outcome = Outcome(137, Reason.OUT_OF_MEMORY, "used too much")
    story.send(events.TaskEnded(job.attempt.tasks[1].key, 2, outcome), "b")
    assert (job.reason, job.exit_code) == (Reason.OUT_OF_MEMORY, 137)
    assert job.message == "rank 1 on b: used too much"


def test_a_preempted_gang_is_no_failure_although_a_rank_crashes_and_it_resumes_by_its_checkpoint():
    story = two_nodes()
    story.join(node_spec("0", storage="0"))
    first = story.submit()
    job = story.submit(workers=2, preemptible=True)
    story.after(10)
    urgent = story.submit(urgency=10, workers=2)
    story.end(job, Reason.EXIT_CODE, 1, rank=1)
    story.end(job, Reason.PREEMPTED, rank=0, saved_state=True)
    assert (job.state, job.retries_used, urgent.state) == (State.QUEUED, 0, State.RUNNING)
    story.end(first)
    story.end(urgent)
    assert job.attempt.tasks[0].allocation.node == "a"


@pytest.mark.parametrize(("peer_status", "state"), [(0, State.FAILED), (143, State.SUCCEEDED)])
def test_a_crash_after_an_early_stop_fails_the_job_unless_the_stop_killed_a_peer(
    peer_status, state
):
    story = two_nodes()
    job = story.submit(workers=2, stop="target", target=1)
    story.report(job, [2, 0.5, 0.4, 0.3])
    story.end(job, Reason.TARGET, peer_status, rank=1)
    story.after(1)
    story.end(job, Reason.EXIT_CODE, 1, rank=0)
    assert job.state is state


def test_a_rank_that_says_it_was_preempted_unasked_has_lost_its_node():
    story = two_nodes()
    job = story.submit(workers=2)
    story.end(job, Reason.PREEMPTED, rank=1)
    story.obey(job)
    assert job.reason is Reason.NODE_LOST


def test_servers_are_ended_after_the_workers_and_the_job_succeeds():
    story = two_nodes()
    job = story.submit(workers=1, servers=1)
    story.end(job, rank=0)
    story.after(11)
    story.obey(job, exit_code=143)
    assert (job.state, job.reason, job.exit_code) == (State.SUCCEEDED, None, 0)


def test_one_ranks_reports_stand_for_the_job():
    story = two_nodes()
    job = story.submit(workers=2)
    story.report(job, falling(3), rank=1)
    assert job.progress.training.points == falling(3)
    story.report(job, flattened(2))
    story.report(job, falling(9), rank=1)
    assert len(job.progress.training.points) == 5


def test_attempts_that_run_together_have_different_ports():
    story = Scenario(node_spec(cpus=60))
    assert len({story.submit(workers=2).attempt.port for _ in range(30)}) == 30


def test_a_job_waits_for_all_that_it_comes_after():
    story = Scenario(node_spec(cpus=3))
    first, second = story.submit(), story.submit()
    last = story.submit(after=[first.id, second.id])
    story.end(first)
    assert last.state is State.QUEUED
    story.end(second)
    assert last.state is State.RUNNING


def test_a_failure_fails_the_whole_chain_after_it():
    story = Scenario()
    chain = [story.submit()]
    for _ in range(5):
        chain.append(story.submit(after=chain[-1].id))
    story.cancel(chain[4])
    story.end(chain[0], Reason.EXIT_CODE, 1)
    failed = Reason.DEPENDENCY_FAILED
    assert [job.reason for job in chain[1:]] == [failed, failed, failed, Reason.CANCELLED, failed]
    assert story.submit(after="ann-99").reason is Reason.REJECTED


def test_a_graph_gets_shares_children_and_traffic_both_ways():
    tasks = [
        {"name": "a", "size": "30M", "sends": {"b": "2M"}},
        {"Name": "b", "size": "10M", "command": "python b.py", "server": "yes"},
    ]
    spec = job_spec(tasks=tasks)
    assert (spec.workers, spec.servers) == (1, 1)
    assert [(t.size, t.children, t.traffic_mb, t.command) for t in spec.graph] == [
        (0.75, (1,), {1: 2}, ()),
        (0.25, (), {0: 2}, ("python", "b.py")),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": "4:2"}, "expected N or MIN:MAX"),
        ({"workers": 0}, "from 1 to 4096"),
        ({"workers": 4000, "servers": 4000}, "from 1 to 4096 tasks"),
        ({"workers": "1:2", "gpu_mem": "1G"}, "cannot go with"),
        ({"tasks": [{}], "workers": 2}, "cannot go with --workers"),
        ({"tasks": [{"name": "a"}, {"name": "a"}]}, "the same name"),
        ({"tasks": [{"name": "a", "sends": {"a": 1}}]}, "list a after it"),
        ({"tasks": [{"sends": {"bakc": 1}}, {"name": "back"}]}, "did you mean back"),
        ({"tasks": [{"sise": 1}]}, "task 0, sise: unknown key; did you mean size"),
        ({"tasks": [{"server": True}, {}]}, "list the workers first"),
    ],
)
def test_a_bad_shape_is_refused(options, message):
    with pytest.raises(BadInput, match=message):
        job_spec(**options)


def test_ranks_that_share_gpus_with_others_never_share_one_with_each_other():
    story = Scenario(node_spec(cpus=8, gpus=2))
    jobs = [story.submit(workers=2, gpu_mem="4G", cpus=1) for _ in range(2)]
    for job in jobs:
        assert sorted(task.allocation.gpu_slots for task in job.attempt.tasks) == [(0,), (1,)]
    assert story.submit(workers=3, gpu_mem="4G", cpus=1).attempts == []
