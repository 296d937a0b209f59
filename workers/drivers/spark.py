"""`--launcher spark`: the tasks form a Spark cluster. `launchers/spark.py` is what runs in them."""

from mlsched.seams import Driver, TaskContext

from ..launchers.local import PROGRAM


class SparkDriver(Driver):
    may_suspend = False  # its master would take the silence for lost executors

    def command(self, task: TaskContext) -> list[str]:
        return [*PROGRAM, "spark", str(task.spec.mem_mib or 0), *super().command(task)]
