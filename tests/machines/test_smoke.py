"""The one scenario that CI runs."""

from tests.machines.stories import cgroup_of, finish, gated, install_head, nodes_are_up, pid_of


def test_a_confined_job_outlives_a_restart_and_a_queued_one_a_power_cut(boot):
    with boot("bookworm") as (head,):
        install_head(head)
        job = gated(head, "a", "--mem 200M")
        cgroup = cgroup_of(head, pid_of(head, "a"))
        limits = head.run(f"cd {cgroup}; cat memory.max cpuset.cpus")
        assert limits.split() == [str(200 << 20), "0"]
        head.run("systemctl restart mlsched")
        finish(head, "a", job)

        held = head.submit("echo kept", "--hold")
        head.power_off()
        nodes_are_up(head.power_on().await_boot(), 1)
        head.run(f"mlsched release {held}")
        head.reaches(held, "succeeded")
        assert head.logs(held) == "kept\n"
