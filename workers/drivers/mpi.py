"""`--launcher mpi`: each task is one rank. `launchers/mpi.py` is what runs in it."""

from mlsched.seams import Driver, TaskContext
from mlsched.spec import mpirun

from ..launchers.local import PROGRAM


class MpiDriver(Driver):
    def command(self, task: TaskContext) -> list[str]:
        launcher, program, *_ = mpirun.parse(super().command(task))
        return [*PROGRAM, "mpi", str(len(launcher)), *launcher, *program]

    def variables(self, task: TaskContext) -> dict[str, str]:
        return mpirun.parse(super().command(task)).variables
