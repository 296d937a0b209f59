import sys
import time
from pathlib import Path

import submitit


def place():
    job = submitit.JobEnvironment()
    return job.global_rank, job.num_tasks, job.node, len(job.hostnames)


def linger():
    Path("began").touch()
    time.sleep(600)


class Counter:
    """Counts until it has been interrupted once, and then a little further."""

    def __init__(self):
        self.count = self.legs = 0

    def __call__(self):
        self.legs += 1
        resumed_at = self.count
        while self.legs == 1 or self.count < resumed_at + 3:
            self.count += 1
            Path("began").touch()
            time.sleep(0.1)
        return self.legs, resumed_at > 0

    def checkpoint(self):
        return submitit.helpers.DelayedSubmission(self)


def await_start():
    while not Path("began").exists():
        time.sleep(0.1)


def failure_of(job):
    try:
        job.result()
    except submitit.core.utils.UncompletedJobError as error:
        return error


executor = submitit.AutoExecutor(folder="logs")
print(executor.cluster)
match sys.argv[1]:
    case "array":
        executor.update_parameters(slurm_array_parallelism=2, mem_gb=1, gpus_per_node=1)
        jobs = executor.map_array(pow, [2, 3, 4], [2, 2, 2])
        print([job.result() for job in jobs], "_" in jobs[0].job_id)
    case "ranks":
        executor.update_parameters(nodes=2, tasks_per_node=2, cpus_per_task=2)
        print(executor.submit(place).results())
    case "failure":
        error = failure_of(job := executor.submit(divmod, 1, 0))
        while job.get_info()["State"] == "RUNNING":
            time.sleep(0.1)
        print("ZeroDivisionError" in str(error), job.state)
    case "cancel":
        job = executor.submit(linger)
        await_start()
        job.cancel()
        print(bool(failure_of(job)), job.state.split()[0])
    case "timeout":
        executor.update_parameters(timeout_min=1, slurm_signal_delay_s=50)
        print(executor.submit(Counter()).result())
    case "interruption":
        job = executor.submit(Counter())
        await_start()
        job._interrupt()
        print(job.result())
