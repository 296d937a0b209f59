"""What a job's graph of tasks adds to MLF-H: a task counts for its children too."""

from mlsched.model.spec import JobSpec


def task_weights(spec: JobSpec, gamma: float) -> list[tuple[float, float]]:
    """For each task, the factors on the learning term and on the other three."""
    if not spec.graph:
        return [(1.0, 1.0)] * spec.task_count
    weights = [(0.0, 0.0)] * len(spec.graph)
    for index in reversed(range(len(spec.graph))):
        learning, rest = spec.graph[index].size, 1.0
        for child in spec.graph[index].children:
            learning += gamma * weights[child][0]
            rest += gamma * weights[child][1]
        weights[index] = (learning, rest)
    return weights
