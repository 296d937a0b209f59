"""Clusters with several types of GPU: asking for one, getting one, and moving between them."""

import pytest
from msgspec.structs import replace

from mlsched.errors import BadInput
from mlsched.model import cards, events
from mlsched.model.job import Allocation, Reason, State, Usage
from mlsched.model.members import Roster
from mlsched.model.messages import Notes
from mlsched.model.node import GpuSlot
from mlsched.model.plan import Obstacle, Plan, Start
from mlsched.model.settings import Settings, parse_settings
from mlsched.model.shares import Quota
from mlsched.scheduling.policies.auto import Auto
from mlsched.scheduling.reasons import impossible
from tests.scenario import Scenario, is_preempted, job_spec, node_spec

T4, A100, RTX = "Tesla T4", "NVIDIA A100-SXM4-80GB", "NVIDIA GeForce RTX 2080 Ti"
MIB = {T4: 15_360, A100: 81_920, RTX: 11_264}
ON_GPU = {"reason": Reason.OUT_OF_MEMORY, "exit_code": 1, "message": "full", "is_gpu_full": True}


def node(name, *types):
    gpus = (GpuSlot(i, f"GPU-{name}-{i}", kind, MIB[kind]) for i, kind in enumerate(types))
    return replace(node_spec(name, cpus=2 * len(types)), gpus=tuple(gpus))


def types_of(job):
    return job.attempt and job.attempt.gpu_type


def train(story, *speedups, rounds=1):
    """Each job trains for a minute at a time, so many times as fast on an A100, and obeys."""
    for _ in range(rounds):
        for job, times in speedups:
            if job.state is State.RUNNING:
                step, began = (job.progress.step or 0) + 1, job.attempt.run_seconds(story.now)
                more = 59 * job.spec.workers * (times if types_of(job) == A100 else 1)
                samples = [events.Sample(step, began + 1), events.Sample(step + more, began + 60)]
                story._from_node(
                    job, lambda t, s=samples: events.Reported(t.key, t.metrics_offset + 1, s)
                )
        story.after(60)
        for job, _ in speedups:
            if job.state is State.STOPPING:
                story.obey(job)


def movable(story, command=None, steps=10**6, **options):
    job = story.submit(command, gpus=1, steps=steps, preemptible=True, **options)
    story.note(job, "asks")
    return job


def teach(story, command, times):
    for kind in ("t4", "a100"):
        job = story.submit(command, gpu_type=kind)
        train(story, (job, times))
        story.end(job)


@pytest.mark.parametrize(
    ("wanted", "name", "matches"),
    [
        *(("a100", A100, True), ("A100-80GB", A100, True), ("a100_sxm4", A100, True)),
        *((A100, A100, True), ("rtx2080ti", RTX, True), ("2080 TI", RTX, True)),
        *(("a10", A100, False), ("t4", "NVIDIA T400", False), ("l4", "NVIDIA L40S", False)),
        *(("a100-40gb", A100, False), ("-", A100, False)),
    ],
)
def test_a_type_is_named_by_whole_words(wanted, name, matches):
    assert cards.matches(wanted, name) is matches


def test_an_unknown_card_is_judged_by_its_generation_and_memory():
    old, new, large = (("X", 8192, "6.1"), ("X", 8192, "8.6"), ("X", 49152, "8.6"))
    assert cards.look_up(*old).power < cards.look_up(*new).power < cards.look_up(*large).power


def test_a_job_gets_one_of_the_types_that_it_lists_and_waits_for_no_other():
    story = Scenario(node("n1", T4, A100, RTX))
    jobs = [story.submit(gpu_type="A100, t4") for _ in range(3)]
    assert list(map(types_of, jobs)) == [T4, A100, None]
    story.join(node("n2", RTX))
    assert story.wait_of(jobs[2]).obstacles == {Obstacle.GPUS: 1, Obstacle.GPU_TYPE: 1}


def test_a_label_gives_declared_gpus_their_type():
    declared = replace(
        node_spec("n2", labels={"gpu": "h100"}), gpus=(GpuSlot(0, "declared-0", "declared"),)
    )
    assert types_of(Scenario(node("n1", T4), declared).submit(gpu_type="H100")) == "h100"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu_type": "h100,l4"}, "no GPU is of type 'h100' or 'l4'"),
        ({"gpu_type": "t4", "gpus": 3}, "the largest node of that type has 2"),
        ({"gpu_type": "t4", "gpu_mem": "40G"}, "job asks for 40G on one GPU"),
        ({"gpus": 3}, "no one type has enough"),
        ({"gpus": 1, "workers": 4}, "--mix-gpus allows several"),
    ],
)
def test_what_no_node_can_meet_is_refused_with_the_types_that_exist(options, message):
    problem = impossible(
        job_spec(**options), "ann", [node("a", T4, T4, A100), node("b", A100)], Roster()
    )
    assert message in problem
    assert f"the cluster has 2 {T4}, 2 {A100}" in problem


@pytest.mark.parametrize(
    "options",
    [{"gpu_type": "a100,"}, {"gpu_type": "t4", "gpus": 0}, {"mix_gpus": True, "workers": "1:2"}],
)
def test_senseless_requests_are_refused(options):
    with pytest.raises(BadInput, match="gpu"):
        job_spec(**options)


@pytest.mark.parametrize("policy", ["auto", "fifo", "mlf-h", "gandiva", "mlf-rl"])
@pytest.mark.parametrize("options", [{"gpus": 2}, {"gpus": 1, "workers": 2}])
def test_a_job_mixes_types_only_if_it_asks(policy, options):
    story = Scenario(node("a", T4, A100, T4))
    story.use(policy)
    blocker, job = story.submit(gpu_type="t4"), story.submit(**options)
    assert job.state is State.QUEUED
    story.cancel(job)
    assert story.submit(mix_gpus=True, **options).state is State.RUNNING
    assert blocker.state is State.RUNNING


def test_a_plan_that_mixes_types_is_not_carried_out():
    class Careless(Auto):
        def plan(self, view):
            both = (Allocation("a", (0,), (0,)), Allocation("b", (0,), (0,)))
            return Plan([Start(job.id, both) for _, job in view.queued(set())])

    story = Scenario(node("a", T4), node("b", A100), policy=Careless())
    assert story.submit(gpus=1, workers=2).state is State.QUEUED
    assert "gpu_type" in story.cluster.policy_error[1]


def test_large_cards_are_taken_last():
    story = Scenario(node("a", A100), node("b", T4), node("c", RTX))
    assert [types_of(story.submit(gpus=1)) for _ in range(3)] == [RTX, T4, A100]


@pytest.mark.parametrize(("times", "expected"), [(10, A100), (1.2, T4)])
def test_a_family_gets_a_scarce_card_only_where_it_gains(times, expected):
    story = Scenario(node("a", A100), node("b", T4))
    teach(story, "train.py", times)
    assert types_of(story.submit("train.py", gpus=1)) == expected


def test_of_two_queued_jobs_the_one_that_gains_more_gets_the_fast_card():
    story = Scenario(node("n1", A100, T4))
    teach(story, "speech.py", 1.9)
    teach(story, "bert.py", 10)
    blocker = story.submit(gpus=2, mix_gpus=True)
    speech, bert = story.submit("speech.py", gpus=1, urgency=9), story.submit("bert.py", gpus=1)
    story.end(blocker)
    assert (types_of(speech), types_of(bert)) == (T4, A100)


@pytest.mark.parametrize(("times", "expected", "attempts"), [(5, A100, 2), (0.5, T4, 3)])
def test_a_resumable_job_tries_an_idle_card_and_stays_where_it_is_faster(times, expected, attempts):
    story = Scenario(node("a", A100), node("b", T4))
    job = movable(story, shape={"resumes": True})
    train(story, (job, times), rounds=10)
    assert (types_of(job), len(job.attempts), job.retries_used) == (expected, attempts, 0)


def test_no_job_moves_without_permission_evidence_or_enough_work():
    story = Scenario(node("a", *[A100] * 3), node("b", *[T4] * 3))
    plain = story.submit(gpus=1, steps=10**6, retries=3)
    unsaved = story.submit(gpus=1, steps=10**6, preemptible=True)
    short = movable(story, steps=70)
    train(story, (plain, 10), (unsaved, 10), (short, 10))
    assert [(types_of(job), len(job.attempts)) for job in (plain, unsaved, short)] == [(T4, 1)] * 3


def test_two_jobs_trade_cards_and_then_stay():
    story = Scenario(node("n1", A100, T4))
    bert, speech = (movable(story, shape={"resumes": True}) for _ in range(2))
    assert (types_of(bert), types_of(speech)) == (T4, A100)
    train(story, (bert, 10), (speech, 1.9), rounds=10)
    assert [(types_of(job), len(job.attempts)) for job in (bert, speech)] == [(A100, 2), (T4, 2)]


def test_a_job_makes_way_for_one_that_can_use_no_other_card():
    story = Scenario(node("a", A100), node("b", T4))
    job = movable(story, shape={"resumes": True}, urgency=9)
    train(story, (job, 5), rounds=3)
    large = story.submit(gpu_mem="40G", urgency=1)
    train(story, (job, 5), rounds=3)
    assert (types_of(large), types_of(job)) == (A100, T4)


@pytest.mark.parametrize("policy", ["auto", "drf"])
@pytest.mark.parametrize(("times", "expected"), [(3, A100), (0.4, T4)])
def test_an_elastic_job_ends_up_on_the_type_that_suits_it(policy, times, expected):
    story = Scenario(node("a", A100, A100), node("b", T4, T4))
    story.use(policy)
    blocker = story.submit(gpus=2, gpu_type="a100")
    job = story.submit(gpus=1, workers="1:2", steps=10**6)
    train(story, (job, times), rounds=3)
    story.end(blocker)
    train(story, (job, times), rounds=15)
    assert (types_of(job), job.spec.workers) == (expected, 2)


def test_a_job_that_ran_out_of_gpu_memory_is_retried_only_on_a_larger_card():
    story = Scenario(node("a", A100), node("b", T4, T4), retry_delay_seconds=0)
    blocker, job = story.submit(gpu_type="a100"), story.submit("big.py", gpus=1, retries=5)
    story.end(job, **ON_GPU)
    story.restart()
    story.after(1)
    job = story.jobs[job.id]
    assert job.state is State.QUEUED
    story.end(story.jobs[blocker.id])
    assert types_of(job) == A100
    story.end(job, **ON_GPU)
    assert (job.state, job.message) == (
        State.FAILED,
        "full; no GPU that it may use has more than 80G",
    )


def test_the_next_job_of_that_family_prefers_a_larger_card():
    story = Scenario(node("a", A100), node("b", T4))
    story.end(first := story.submit("big.py", gpus=1), **ON_GPU)
    assert (first.state, types_of(story.submit("big.py", gpus=1))) == (State.FAILED, A100)


def test_running_out_of_the_hosts_memory_says_nothing_of_the_card():
    story = Scenario(node("a", A100), node("b", T4), retry_delay_seconds=0)
    story.end(job := story.submit(gpus=1, retries=1), **ON_GPU | {"is_gpu_full": False})
    story.after(1)
    assert types_of(job) == T4


def pushed_off_the_a100(story, **ending):
    blocker, job = story.submit(gpu_type="t4"), movable(story)
    story.after(60)
    urgent = story.submit(gpu_type="a100", urgency=10)
    assert is_preempted(job)
    story.obey(job, **ending)
    story.end(blocker)
    return job, urgent


def test_a_preempted_job_does_not_go_on_on_a_card_that_is_too_small_for_it():
    story = Scenario(node("a", A100), node("b", T4))
    job, urgent = pushed_off_the_a100(story, usage=Usage(gpu_mem_mib={"GPU-a-0": 30_000}))
    assert job.state is State.QUEUED
    story.end(urgent)
    assert types_of(job) == A100


def test_a_job_does_not_fail_for_having_been_moved_to_a_smaller_card():
    story = Scenario(node("a", A100), node("b", T4))
    job, urgent = pushed_off_the_a100(story)
    story.end(job, **ON_GPU)
    story.end(urgent)
    assert (types_of(job), job.retries_used) == (A100, 0)


def test_the_commonest_card_weighs_one_unless_a_setting_says_otherwise():
    nodes = node("a", A100), node("b", T4, T4)
    given = parse_settings({"gpu_weights": "A100=2, t4=0.5"}, "a test")
    for story, expected in (Scenario(*nodes), [1, 4.5]), (Scenario(*nodes, **given), [0.5, 2]):
        assert [story.submit(gpu_type=kind).attempt.gpus for kind in ("t4", "a100")] == expected
    assert Scenario(nodes[0]).submit(gpus=1).attempt.gpus == 1
    with pytest.raises(BadInput, match="gpu_weights"):
        Settings(**parse_settings({"gpu_weights": "a100=-1"}, "a test"))


def test_a_quota_counts_cards_by_weight():
    story = Scenario(node("a", A100), node("b", T4, T4, T4))
    story.send(events.QuotaChanged("ann", Quota(gpus=5)), "admin")
    large, small = story.submit(gpu_type="a100"), story.submit(gpus=1)
    assert (large.state, story.wait_of(small).over_quota) == (State.RUNNING, True)
    nodes, roster = (
        [one.node.spec for one in story.state.node_infos.values()],
        Roster(quotas={"ann": Quota(4)}),
    )
    assert "such a GPU counts as 4.5" in impossible(large.spec, "ann", nodes, roster)


def test_an_elastic_job_keeps_to_the_sizes_that_its_trainer_allows():
    story = Scenario(node_spec(cpus=3))
    job = story.submit("train.py", workers="1:4", steps=10**6)
    notes = Notes(worker_counts=(1, 2, 4))
    story._from_node(job, lambda task: events.TaskNoted(task.key, notes))
    assert (job.spec.workers, job.attempt.stop) == (3, Reason.RESIZED)
    train(story, (job, 1), rounds=5)
    assert job.spec.workers == 2
    story.end(job)
    assert story.submit("train.py", workers="1:4").spec.workers == 1
