import parsl
from parsl.executors import HighThroughputExecutor
from parsl.launchers import SrunLauncher
from parsl.providers import SlurmProvider


@parsl.python_app
def step():
    import os

    return os.environ["SLURM_STEP_NUM_NODES"]


if __name__ == "__main__":
    provider = SlurmProvider(nodes_per_block=2, launcher=SrunLauncher())
    executor = HighThroughputExecutor(
        provider=provider, address="127.0.0.1", max_workers_per_node=1
    )
    with parsl.load(parsl.Config(executors=[executor])):
        print(step().result(), *(each.state.name for each in executor.status().values()))
