"""Cluster files: Tiresias's, which counts equal nodes, and Alibaba's, which lists each."""

from mlsched.model.values import MAX_MIB
from mlsched.sim.readers.table import Table
from mlsched.sim.trace import MAX_CORES, MAX_GPUS, MAX_NODES, Machine, alike

UNIFORM_COLUMNS = (
    "num_switch",
    "num_node_p_switch",
    "num_gpu_p_node",
    "num_cpu_p_node",
    "mem_p_node",
)
LIST_COLUMNS = ("cpu_milli", "memory_mib", "gpu")


def read_uniform(table: Table) -> list[Machine]:
    machines: list[Machine] = []
    for kind, row in enumerate(table):
        count = row.whole("num_switch", 1) * row.whole("num_node_p_switch", 1)
        if len(machines) + count > MAX_NODES:
            raise row.fail(f"more than the limit of {MAX_NODES} nodes")
        gpus, cores = (
            row.whole("num_gpu_p_node", 0, MAX_GPUS),
            row.whole("num_cpu_p_node", 1, MAX_CORES),
        )
        mem_mib = round(row.number("mem_p_node", 0, MAX_MIB >> 10) * 1024)
        machines += alike(Machine("", gpus, cores, mem_mib), count, f"node{kind}")
    return machines


def read_list(table: Table) -> list[Machine]:
    machines: list[Machine] = []
    for row in table:
        if len(machines) == MAX_NODES:
            raise row.fail(f"more than the limit of {MAX_NODES} nodes")
        cores = row.whole("cpu_milli", 1000, 1000 * MAX_CORES) // 1000
        gpus, mem_mib = row.whole("gpu", 0, MAX_GPUS), row.whole("memory_mib", 0, MAX_MIB)
        machines.append(Machine(f"node-{len(machines):05}", gpus, cores, mem_mib))
    return machines
