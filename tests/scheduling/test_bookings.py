import pytest

from mlsched.model import events
from mlsched.model.job import State
from mlsched.model.node import Booking
from mlsched.model.plan import Obstacle
from mlsched.registry import POLICIES
from tests.scenario import Scenario, is_preempted, node_spec

HOUR = 3600


def book(s, start, end, user=None, nodes=("n1",)):
    s.send(events.NodesBooked(Booking("b1", s.now + start, s.now + end, user), nodes), "admin")


@pytest.mark.parametrize("policy", [name for name in POLICIES if name != "hypersched"])
def test_only_jobs_that_will_be_gone_start_before_a_booking(policy):
    s = Scenario(node_spec(cpus=4))
    s.use(policy)
    book(s, 2 * HOUR, 3 * HOUR)
    long, endless, short = s.submit(time="3h"), s.submit(), s.submit(time="1h")
    assert [job.state for job in (long, endless, short)] == ["queued", "queued", "running"]
    assert s.wait_of(endless).obstacles == {Obstacle.BOOKED: 1}
    s.after(3 * HOUR)
    assert (long.state, endless.state) == (State.RUNNING, State.RUNNING)
    assert s.state.node_infos["n1"].node.bookings == ()


def test_a_distant_booking_holds_up_only_a_limit_that_reaches_it():
    s = Scenario(node_spec(cpus=2))
    book(s, 100 * HOUR, 101 * HOUR)
    assert (s.submit(time="5d").state, s.submit().state) == (State.QUEUED, State.RUNNING)


def test_a_node_that_is_booked_for_a_user_takes_only_theirs_through_a_restart():
    s = Scenario(node_spec(cpus=2))
    book(s, 0, HOUR, "bob")
    s.restart()
    anns, bobs = s.submit(time=1), s.submit(user="bob")
    assert (anns.state, bobs.state) == (State.QUEUED, State.RUNNING)
    s.send(events.BookingCancelled("b1"), "admin")
    assert anns.state is State.RUNNING


def test_at_its_start_only_preemptible_jobs_give_way():
    s = Scenario(node_spec(cpus=2))
    plain = s.submit()
    book(s, 60, HOUR)
    yielding = s.submit(preemptible=True)
    s.after(61)
    assert (plain.state, is_preempted(yielding)) == (State.RUNNING, True)
    s.obey(yielding)
    assert yielding.state is State.QUEUED


def test_a_limit_cannot_be_raised_into_a_booking():
    s = Scenario()
    book(s, 2 * HOUR, 3 * HOUR)
    job = s.submit(time="1h")
    for asked, kept in (3 * HOUR, HOUR), (0, HOUR), (1.5 * HOUR, 1.5 * HOUR):
        s.send(events.Amended(job.id, time_seconds=asked), "ann")
        assert job.spec.time_seconds == kept
