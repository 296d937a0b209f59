from tests.cluster import until
from tests.serving.deployed import NAMES, Deployed, model


def test_three_models_meet_their_rates_and_are_replanned_without_a_failed_request(make_cluster):
    cluster = make_cluster().up("--cpus=3", "--gpus=0")
    plan = Deployed(cluster)
    plan.write(*map(model, NAMES))
    found = plan.apply("--cool-down=4s")
    (device,) = found["device_jobs"]
    assert (found["cost"], found["goodput"], len(found["replicas"])) == (1, 60, 3)
    (merged,) = plan.events(device, "merged")
    assert merged["weights_mib"] < 0.6 * merged["apart_mib"]
    assert plan.engine(device, "first") == plan.engine(device, "second")
    assert plan.engine(device, "stranger").nice() - plan.engine(device, "first").nice() == 3

    def devices_at(cost):
        status = plan.status()
        return status["cost"] == len(status["device_jobs"]) == cost and set(status["device_jobs"])

    with plan.queried(*NAMES):
        plan.load(first=20, second=20, stranger=20)
        jobs = until(lambda: plan.load(stranger=60) and devices_at(cost=2), 120)
        (spare,) = jobs - until(lambda: devices_at(cost=1), 120)
        assert cluster.client.job(spare).wait(60).state == "cancelled"

    assert "chooses its models' batch sizes" in cluster.run("tune", "first", status=2).stderr
    plan.gateway.cancel()
    assert {cluster.client.job(job).wait(60).state for job in jobs} == {"cancelled"}


def test_a_plan_that_the_cluster_cannot_hold_is_not_applied(cluster):
    plan, before = Deployed(cluster, "t4"), len(cluster.client.jobs())

    def refusal(*flags, status):
        return cluster.run("plan", plan.path, *flags, status=status).stderr

    plan.write(model("first", "t4"))
    assert "it may use 0 x t4" in refusal("--apply", "--node-env", status=1)
    assert "no plan called shop is deployed" in refusal("--status", status=2)
    plan.write({key: value for key, value in model("first", "t4").items() if key != "source"})
    assert "first has no source" in refusal("--apply", status=2)
    assert len(cluster.client.jobs()) == before
