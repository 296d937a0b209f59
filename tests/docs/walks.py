"""What is done with each fenced block of the manual. A new block needs an entry here."""

from mlsched.model import urls
from mlsched.serving.planning.file import read_plan_file
from mlsched_workers.supervisor.curves.parser import LogParser
from tests.docs.pages import ROOT
from tests.docs.steps import File, Foreground, Given, NotRun, Read, Shell, Up, Walk

README, START, TRAINING = "README.md", "docs/start.md", "docs/training.md"
TRAINERS = "docs/training/trainers.md"
JOBS, SWEEPS, SLURM = "docs/jobs.md", "docs/jobs/sweeps.md", "docs/jobs/slurm.md"
DISTRIBUTED, CLUSTER = "docs/jobs/distributed.md", "docs/cluster.md"
SHARING, WATCHING = "docs/cluster/sharing.md", "docs/cluster/watching.md"
COMPOSE, CACHES = "docs/cluster/compose.md", "docs/policies/caches.md"
POLICIES, LEARNING = "docs/policies.md", "docs/policies/learning.md"
INTERACTIVE = "docs/jobs/interactive.md"
SIMULATION, SERVING, PACKING = "docs/simulation.md", "docs/serving.md", "docs/serving/packing.md"

INSTALLS = "installs packages; tests/live/test_installed.py does that with the wheel"
DOCKER = "needs a Docker engine; tests/machines has one"
SPARK = "needs Spark and Java; tests/slow/test_spark.py runs such a job where they are"

NOT_RUN = [
    NotRun(README, "make demo", "`make test` runs this test; Start's walk has the demo"),
    NotRun(START, "pip install", INSTALLS),
    NotRun(DISTRIBUTED, "--launcher spark", SPARK),
    NotRun(SHARING, "mlsched install", "needs systemd; tests/machines runs it"),
    NotRun("docs/jobs/containers.md", "--image", DOCKER),
    NotRun("docs/jobs/gpu-types.md", "--gpu-type", "needs cards; tests/live fakes them"),
    NotRun(TRAINERS, "--workers 1:4", "needs the frameworks; tests/trainers has them"),
    NotRun(SERVING, "hf:distilbert", "needs the hub; tests/trainers serves its models"),
    NotRun(COMPOSE, "docker compose up", DOCKER),
    NotRun(COMPOSE, "docker compose exec", DOCKER),
    *(
        NotRun(
            INTERACTIVE, words, "stays in the foreground; tests/live/test_interactive.py runs it"
        )
        for words in ("mlsched exec 12", "Host *", "mlsched jupyter")
    ),
    NotRun(POLICIES, "learning  =", "a formula"),
    *(
        NotRun("docs/architecture.md", name, "test_architecture.py runs it")
        for name in ("class Smallest", "class Nsight", "def count")
    ),
]

CLIENT = "from mlsched import Client\nclient = Client()"
LOOP = """
first_step, steps, train_step = 0, 10**6, lambda: __import__("time").sleep(0.01) or 0.1
save = lambda folder, step: print("saved", os.path.isdir(folder))
"""
TORCH = """
import torch
x, y, model = torch.rand(1024, 4), torch.rand(1024, 1), torch.nn.Linear(4, 1)
optimizer, criterion = torch.optim.SGD(model.parameters(), lr=0.1), torch.nn.MSELoss()
"""
RUN = "mlsched run -- python"
CERTIFICATE = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost "
    "-keyout key.pem -out cert.pem"
)
JOIN_PASSWORD = """$(python -c 'import json, sys; print(json.load(sys.stdin)["password"])' \
    < "$MLSCHED_HOME/join.json")"""
FINGERPRINT = (
    """$(openssl x509 -in "$MLSCHED_HOME/tls.pem" -outform der | sha256sum | cut -c -64)"""
)
NFS = {"/nfs/mlsched": "nfs"}


def each_line_gives_a_loss(text):
    for line in text.splitlines():
        (point,) = LogParser("loss", None).read(line)
        assert point.keys() & {"loss", "train_loss"}, line


def is_a_sentinel_url(text):
    form = text.strip().replace("PORT", "26379").replace("DB", "1")
    assert len(urls.parse(form.replace("[", "").replace("]", "")).sentinels) == 2


WALKS = [
    Walk(
        "readme",
        "--cpus=8 --gpus=8",
        [
            Given("python export.py", heavy=True),
            Shell(
                README,
                "pip install",
                not_run={"pip install": INSTALLS},
                slow=("torchrun", "mlsched serve"),
                prints="epoch 5 .*auto.*fifo.*mlsched is down",
            ),
        ],
    ),
    Walk(
        "readme-sweep",
        "--cpus=2 --gpus=0",
        [
            Shell(README, "--sweep", prints="dashboard: http"),
            Given("mlsched leaderboard 1 | grep halved"),
        ],
        heavy=True,
    ),
    Walk(
        "start",
        "--cpus=2 --gpus=0",
        [
            Shell(START, "mlsched up"),
            File(START, "for epoch", "train.py"),
            Shell(START, "mlsched submit", prints=r"epoch 20 loss 0\.1500.*0\.15"),
            File(START, "mlsched.report", "loop.py"),
            Shell(START, "mlsched run", prints=r"saving at step \d\d\d?\n"),
            File(START, "Client()", "a.py", use="python a.py", prints=r"succeeded .*0\.15"),
            Shell(START, "mlsched demo", prints="Early stops: [1-9]", heavy=True),
            Shell(START, "mlsched down", prints="mlsched is down"),
        ],
    ),
    Walk(
        "jobs",
        "--cpus=4 --gpus=2",
        [
            Up(),
            Shell(JOBS, "--mem 32G", fill={"32G": "256M"}, prints="epoch 5"),
            Shell(INTERACTIVE, "--pty"),
            File(JOBS, "[env]", "job.toml", use="mlsched run job.toml", prints="epoch 5"),
            Shell(SLURM, "slurm-commands", fill={"~/": "$PWD/"}, prints="Submitted batch job"),
            Shell(SLURM, "--urgency 8"),
            Given("grep -x 'data/ --fast' slurm-*.out"),
            Shell(SWEEPS, "--array 0-99", prints="6 jobs.*30 jobs"),
            File(SWEEPS, "client.submit", "a.py", before=CLIENT, use="python a.py", prints="'lr'"),
            Read(TRAINING, "epoch 3 loss", each_line_gives_a_loss),
            Given("seq -f 'step %g loss 0.5' 200 | tee monday.log > tuesday.log"),
            Shell(TRAINING, "mlsched replay", prints="monday.log.*converged.*tuesday.log"),
            File(
                TRAINING,
                "mlsched.report",
                "a.py",
                before=LOOP,
                use="mlsched run --stop target --target 1 -- python a.py",
                prints="saved True",
            ),
            File(COMPOSE, "Client()", "a.py", use="python a.py", prints="^succeeded", heavy=True),
            Shell(SIMULATION, "history export", slow=("--workload mlfs",), prints="tiresias"),
            Given("test -s past.html"),
            Shell(SIMULATION, "l40s", prints="MEAN JCT"),
        ],
    ),
    Walk(
        "suspension",
        "--cpus=1 --gpus=1",
        [
            Up(),
            Given("echo 'import time; time.sleep(2)' > train.py"),
            Shell("docs/jobs/suspension.md", "mlsched pause", prints="is (suspended|held)"),
        ],
    ),
    Walk(
        "distributed",
        "--nodes=2 --cpus=4 --gpus=4",
        [
            Up(listens=True),
            Given(f"mpicc {ROOT}/tests/fixtures/allreduce.c -o solver", needs=("mpicc", "mpirun")),
            Shell(DISTRIBUTED, "mpirun", slow=("torchrun", "examples/")),
            File(
                DISTRIBUTED,
                "Loop(",
                "a.py",
                before=TORCH,
                use="mlsched run --workers 2 -- python a.py && test -s model.pt",
                heavy=True,
            ),
        ],
    ),
    Walk(
        "lightning",
        "--cpus=1 --gpus=0",
        [
            Up(needs=("lightning",)),
            File(
                TRAINERS,
                "mlsched.lightning",
                "a.py",
                before="from for_lightning import Trainer, model",
                use=f"{RUN} a.py && mlsched metrics 1 --json",
                prints='"loss":',
            ),
        ],
        heavy=True,
    ),
    Walk(
        "transformers",
        "--cpus=1 --gpus=0",
        [
            Up(needs=("transformers", "accelerate")),
            File(
                TRAINERS,
                "mlsched.transformers",
                "a.py",
                before="from for_transformers import Trainer, args, model",
                use=f"{RUN} a.py && mlsched metrics 1 --json",
                prints='"loss":',
            ),
        ],
        heavy=True,
    ),
    Walk(
        "cluster",
        "--nodes=0",
        [
            Read(SHARING, "sentinel://", is_a_sentinel_url),
            Given('mkdir "$MLSCHED_HOME"'),
            File(CLUSTER, "storage =", "../home/config.toml", fill=NFS),
            Shell(SHARING, "--detach", prints=r"rediss://join:\w+@\S+:6380", listens=True),
            Foreground(CLUSTER, "mlsched node", fill=NFS, probe="mlsched nodes | grep 'gpu1 *up'"),
            Foreground(
                SHARING,
                "DIGITS mlsched node",
                needs=("openssl",),
                fill={"PASSWORD": JOIN_PASSWORD, "head": "127.0.0.1", "DIGITS": FINGERPRINT},
                probe="test $(mlsched nodes | grep -cw up) = 2",
            ),
            Shell(SHARING, "user add", prints="rediss://ann:.*removed ann"),
            Shell(SHARING, "mlsched quota"),
            Shell(CLUSTER, "mlsched book", prints="gpu1 .* maintenance +new driver"),
            Shell(CLUSTER, "mlsched backup", fill={"/new/home": "../new"}, prints="restored"),
            Given(CERTIFICATE, needs=("openssl", "curl")),
            Foreground(
                WATCHING, "mlsched web", probe="curl -f --cacert cert.pem https://localhost:8470"
            ),
        ],
    ),
    Walk(
        "caches",
        "--cpus=16 --gpus=0",
        [Shell(CACHES, "placement=sns", prints="ce .*cs .*sns ", listens=True)],
        heavy=True,
    ),
    Walk(
        "learning",
        "--cpus=2 --gpus=0",
        [
            Up(),
            Given("mlsched run --array 0-49 -- python train.py"),
            Shell(LEARNING, "train auto", prints="LONGEST WAIT.*now auto"),
            Shell(LEARNING, "use mlf-rl", prints="now mlf-rl.*now mlf-rl.*now auto"),
            File(LEARNING, "SchedulingEnv", "a.py", use="python a.py", prints=r"\d\.\d"),
        ],
        heavy=True,
    ),
    Walk(
        "serving",
        "--cpus=3 --gpus=0",
        [
            Up(),
            Shell(SERVING, "mlsched tune", fill={"25ms": "250ms"}),
            Given("test -s tuning.png"),
            File(SERVING, "def build", "ranker.py"),
            Shell(SERVING, "ranker.py:build --name", prints='"outputs"', needs=("curl",)),
        ],
        heavy=True,
    ),
    Walk(
        "servers",
        "--cpus=1 --gpus=0",
        [Up(), Shell("docs/serving/servers.md", "curl", prints="Directory", needs=("curl",))],
    ),
    Walk(
        "packing",
        "--cpus=4 --gpus=0",
        [
            File(PACKING, "[[device]]", "shop.toml", read=read_plan_file),
            Shell(PACKING, "mlsched calibrate", heavy=True),
            Given("test -s plan.png", heavy=True),
        ],
    ),
]
