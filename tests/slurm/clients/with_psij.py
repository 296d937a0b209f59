from pathlib import Path

from psij import Job, JobExecutor, JobSpec, ResourceSpecV1
from psij.executors.batch.slurm import SlurmExecutorConfig

config = SlurmExecutorConfig(queue_polling_interval=1, initial_queue_polling_delay=1)
executor = JobExecutor.get_instance("slurm", config=config)
ranks = JobSpec("printenv", ["SLURM_PROCID"], stdout_path=Path("ranks").absolute(), launcher="srun")
ranks.resources = ResourceSpecV1(node_count=2, processes_per_node=2)
jobs = [Job(ranks), Job(JobSpec("false")), Job(JobSpec("sleep", ["600"]))]
for job in jobs:
    executor.submit(job)
jobs[-1].cancel()
print(*(job.wait().state for job in jobs), *sorted(Path("ranks").read_text().split()))
