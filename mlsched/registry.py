"""Everything that plugs in, by name. To add one, write its file and give it a line here.

Entries are import paths, loaded on first use. So the kernel imports no extension, and a command
loads only what it needs.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar, cast

from mlsched.errors import BadInput
from mlsched.model import values, wording

if TYPE_CHECKING:
    from mlsched.api.controllers import Controller
    from mlsched.api.views import DriverView
    from mlsched.model.events import Profiled
    from mlsched.model.job import Job, Task
    from mlsched.scheduling.policies.base import BasePolicy
    from mlsched.scheduling.resources.placing import Placement
    from mlsched.scheduling.state import ClusterState
    from mlsched.scheduling.view import View
    from mlsched.seams import Driver, NodePlugin

T = TypeVar("T")


class Registry(Mapping[str, T]):
    def __init__(self, paths: dict[str, str]) -> None:
        self.paths = paths
        self._loaded: dict[str, T] = {}

    def __getitem__(self, name: str) -> T:
        if name not in self._loaded:
            module, _, attribute = self.paths[name].partition(":")
            self._loaded[name] = cast(T, getattr(import_module(module), attribute))
        return self._loaded[name]

    def __contains__(self, name: object) -> bool:
        return name in self.paths

    def __iter__(self) -> Iterator[str]:
        return iter(self.paths)

    def __len__(self) -> int:
        return len(self.paths)


def known_name(given: str, names: Collection[str], kind: str) -> str:
    if (name := given.strip().lower().replace("_", "-")) not in names:
        raise BadInput(f"unknown {kind} {wording.excerpt(given)}; {values.suggest(name, names)}")
    return name


POLICIES: "Registry[type[BasePolicy]]" = Registry(
    {
        "auto": "mlsched.scheduling.policies.auto:Auto",
        "mlf-h": "mlsched.scheduling.policies.mlf_h:MlfH",
        "mlf-rl": "mlsched.learn.policies.mlf_rl:MlfRl",
        "mlfs": "mlsched.learn.policies.mlf_rl:Mlfs",
        "dl2": "mlsched.learn.policies.dl2:Dl2",
        "fifo": "mlsched.scheduling.policies.fifo:Fifo",
        "fair": "mlsched.scheduling.policies.fair:Fair",
        "srtf": "mlsched.scheduling.policies.srtf:Srtf",
        "tiresias": "mlsched.scheduling.policies.tiresias:Tiresias",
        "gandiva": "mlsched.scheduling.policies.gandiva:Gandiva",
        "slaq": "mlsched.scheduling.policies.slaq:Slaq",
        "graphene": "mlsched.scheduling.policies.graphene:Graphene",
        "hypersched": "mlsched.scheduling.policies.hypersched:HyperSched",
        "drf": "mlsched.scheduling.policies.drf:Drf",
        "tetris": "mlsched.scheduling.policies.tetris:Tetris",
        "optimus": "mlsched.scheduling.policies.optimus:Optimus",
    }
)
PLACEMENTS: "Registry[Callable[[View], Placement]]" = Registry(
    {
        "pack": "mlsched.scheduling.placements.pack:pack",
        "spread": "mlsched.scheduling.placements.spread:spread",
        "ideal-point": "mlsched.scheduling.placements.ideal_point:ideal_point",
        "same-size": "mlsched.scheduling.placements.same_size:same_size",
        "ce": "mlsched.cache.placements:ce",
        "cs": "mlsched.cache.placements:cs",
        "sns": "mlsched.cache.placements:sns",
    }
)
#: The placements that profile programs, each with what the scheduler does with a new profile.
PROFILERS: "Registry[Callable[[ClusterState, Job, Profiled, float], list[Task]]]" = Registry(
    {"sns": "mlsched.cache.bookings:profiled"}
)

#: The drivers that users choose with `--launcher`.
LAUNCHERS = {
    "mpi": "mlsched_workers.drivers.mpi:MpiDriver",
    "spark": "mlsched_workers.drivers.spark:SparkDriver",
}
DRIVERS: "Registry[type[Driver]]" = Registry(
    {
        "plain": "mlsched.seams:Driver",
        "script": "mlsched_workers.drivers.script:ScriptDriver",
        "container": "mlsched_workers.drivers.container:ContainerDriver",
        "service": "mlsched.serving.driver:ServiceDriver",
        **LAUNCHERS,
    }
)
#: By driver, what `status`, `show` and the JSON say about its jobs.
DRIVER_VIEWS: "Registry[type[DriverView]]" = Registry(
    {"service": "mlsched.serving.views:ServiceView"}
)
NODE_PLUGINS: "Registry[type[NodePlugin]]" = Registry(
    {"cache": "mlsched.cache.node.plugin:CachePlugin"}
)
#: Each runs as the beat task `mlsched.beat.NAME`.
CONTROLLERS: "Registry[type[Controller]]" = Registry(
    {
        "replan": "mlsched.serving.controller:PlanController",
        "scale": "mlsched.serving.servers.controller:ServerController",
        "retrain": "mlsched.learn.controller:RetrainingController",
    }
)
#: The dashboard's pages that come from extensions.
PAGES: "Registry[Callable[[Any], dict[str, Any]]]" = Registry(
    {"services": "mlsched.serving.views:services_page"}
)

#: Each command's module within `mlsched`, and its summary. The function has the command's name.
COMMANDS = {
    "up": ("cli.cluster.up", "start Redis, the scheduler and nodes on this machine"),
    "down": ("cli.cluster.up", "stop them; the queue and history stay"),
    "restart": ("cli.cluster.up", "restart them, and leave jobs running"),
    "submit": ("cli.jobs.submit", "queue a command, a sweep, a job file or a Slurm script"),
    "run": ("cli.jobs.run", "submit, stream the output, and exit with the job's status"),
    "exec": ("cli.jobs.exec", "run a command or a shell inside a running job"),
    "jupyter": ("cli.jobs.jupyter", "start JupyterLab as a job, and give its URL"),
    "status": ("cli.jobs.status", "list jobs"),
    "top": ("cli.cluster.top", "watch the nodes and the queue"),
    "show": ("cli.jobs.show", "show one job"),
    "why": ("cli.jobs.why", "say why a job waits, and how its priority is made up"),
    "logs": ("cli.jobs.logs", "print a job's output"),
    "metrics": ("cli.jobs.logs", "print what a job has reported"),
    "replay": ("cli.jobs.replay", "read past logs, and show where a stop rule would act"),
    "profile": ("cache.cli", "show how programs depend on cache and memory bandwidth"),
    "wait": ("cli.jobs.status", "wait for jobs to finish"),
    "cancel": ("cli.jobs.status", "cancel jobs"),
    "hold": ("cli.jobs.update", "keep queued jobs from starting"),
    "pause": ("cli.jobs.update", "suspend running jobs in place, and free their cores and GPUs"),
    "release": ("cli.jobs.update", "let held or paused jobs go on"),
    "update": ("cli.jobs.update", "change the urgency, deadline or time limit of jobs"),
    "rerun": ("cli.jobs.update", "submit finished jobs again, or the failed jobs of an array"),
    "fetch": ("cli.jobs.fetch", "unpack the code that a job froze with --snapshot"),
    "clean": ("cli.jobs.clean", "delete the checkpoints and snapshots of your finished jobs"),
    "leaderboard": ("cli.jobs.leaderboard", "rank the jobs of a sweep"),
    "usage": ("cli.admin.usage", "show each user's GPU hours and core hours"),
    "quota": ("cli.admin.usage", "show or set the most that a user may hold at once"),
    "serve": ("serving.cli.serve", "serve a model within a latency target, or any HTTP server"),
    "tune": ("serving.cli.tune", "find a service's best setting, live or simulated"),
    "load": ("serving.cli.load", "send queries to a service, and report their latency"),
    "calibrate": ("serving.cli.estimate", "time operators on this machine, for estimates"),
    "estimate": ("serving.cli.estimate", "predict a model's latency and memory"),
    "plan": ("serving.cli.plan", "pack many models onto few devices, and deploy them"),
    "nodes": ("cli.cluster.nodes", "list nodes, their capacity and their use"),
    "drain": ("cli.cluster.nodes", "give a node no new jobs"),
    "resume": ("cli.cluster.nodes", "open a drained or faulty node again"),
    "book": ("cli.cluster.book", "keep nodes for a user or for maintenance, or list bookings"),
    "forget": ("cli.cluster.nodes", "give up on a node that will not return"),
    "user": ("cli.admin.users", "add, remove or list credentials"),
    "backup": ("cli.admin.backup", "write the queue, history and users to a file"),
    "restore": ("cli.admin.backup", "read a backup into a new cluster"),
    "policy": ("cli.admin.policy", "list, switch or train scheduling policies"),
    "history": ("cli.admin.history", "export the cluster's past as a trace"),
    "simulate": ("cli.admin.simulate", "replay a trace under other policies or hardware"),
    "info": ("cli.cluster.up", "show the cluster's version, policy and processes"),
    "doctor": ("cli.cluster.doctor", "check what works on this machine"),
    "demo": ("cli.cluster.demo", "watch real training on a throw-away cluster"),
    "scheduler": ("cli.cluster.roles", "run the scheduler in the foreground"),
    "node": ("cli.cluster.roles", "run a node in the foreground"),
    "install": ("cli.cluster.install", "have systemd run a head or a node, now and at each boot"),
    "flower": ("cli.cluster.roles", "run Flower in the foreground"),
    "web": ("cli.cluster.roles", "run the dashboard in the foreground"),
    "slurm-commands": (
        "cli.cluster.slurm_commands",
        "write sbatch, squeue and the rest to a folder",
    ),
    "completion": ("cli.completion", "print the script that completes commands in a shell"),
}
#: The same for subcommands that have a parser of their own.
SUBCOMMANDS = {
    ("policy", "train"): ("learn.cli", "train a policy in the simulator"),
    ("install", "head"): ("cli.cluster.install", "have systemd run `up` with these options"),
    ("install", "node"): ("cli.cluster.install", "have systemd run `node` with these options"),
}
