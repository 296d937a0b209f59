from mlsched.serving.servers.balancer import Balancer, Member
from mlsched.serving.servers.settings import Demand, Needs, Server


def balancer(*jobs):
    made = Balancer(Server(Needs(), least=0, most=3, concurrency=2), 60, Demand())
    made.members = [Member(job, None) for job in jobs]
    return made


def test_the_time_to_start_is_not_idle_time():
    made = balancer()
    assert [made.review(now).replicas for now in (0, 500)] == [1, 1]
    made.members.append(Member("a", None))
    assert [made.review(now).replicas for now in (501, 560, 562)] == [1, 1, 0]
    assert made.demand == Demand(0, 0, has_answered=True, retired=("a",))


def test_a_request_between_two_reviews_keeps_a_replica():
    made = balancer("a")
    made.review(0)
    made.count(+1), made.count(-1)
    assert [made.review(now).replicas for now in (50, 100, 111)] == [1, 1, 0]


def test_a_replica_leaves_only_once_its_requests_have_ended():
    made = balancer("a", "b")
    first, second = made.members
    made.count(100)
    assert made.review(0).replicas == 3
    made.count(-98)
    first.busy = second.busy = 1
    assert (made.review(100).replicas, made.demand.retired, made.choose(100)) == (1, (), first)
    second.busy = 0
    assert made.choose(100) is first
    assert made.review(101).retired == ("b",)
