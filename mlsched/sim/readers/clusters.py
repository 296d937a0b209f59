"""Cluster files: Tiresias's and Sia's, which count equal nodes, and Alibaba's, which lists each."""

from mlsched.model import cards, values
from mlsched.model.values import MAX_MIB
from mlsched.sim.readers.table import Table
from mlsched.sim.trace import GPU_MEM_MIB, MAX_CORES, MAX_GPUS, MAX_NODES, Machine, alike

UNIFORM_COLUMNS = (
    "num_switch",
    "num_node_p_switch",
    "num_gpu_p_node",
    "num_cpu_p_node",
    "mem_p_node",
)
LIST_COLUMNS = ("cpu_milli", "memory_mib", "gpu")
TYPED_COLUMNS = ("type", "gpu", "nodes", "gpus_per_node")
#: What a node has for each GPU, where nothing says.
CORES_PER_GPU, MEM_MIB_PER_GPU = 12, 96 * 1024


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
        # Pods ask for a share of a GPU, so all are given one size.
        typed = ((row.text("model"), GPU_MEM_MIB),) * gpus if row.text("model") else ()
        machines.append(Machine(f"node-{len(machines):05}", gpus, cores, mem_mib, cards=typed))
    return machines


def card(name: str) -> tuple[str, int]:
    return name, cards.look_up(name).gib * 1024 or GPU_MEM_MIB


def read_typed(table: Table) -> list[Machine]:
    machines: list[Machine] = []
    for kind, row in enumerate(table):
        if len(machines) + (count := row.whole("nodes")) > MAX_NODES:
            raise row.fail(f"more than the limit of {MAX_NODES} nodes")
        gpus = row.whole("gpus_per_node", 1, MAX_CORES // CORES_PER_GPU)
        model = Machine("", gpus, gpus * CORES_PER_GPU, gpus * MEM_MIB_PER_GPU)
        typed = (card(row.parse("gpu", values.text(100))),) * gpus
        machines += alike(model._replace(cards=typed), count, f"node{kind}")
    return machines
