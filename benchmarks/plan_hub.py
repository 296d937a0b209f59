"""Three fine-tunings of MiniLM and two other models: as planned, and with a device for each."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from comparison import print_table
from harness import cli, cluster
from plan_instances import as_toml

BASE, DEVICE_MIB, SECONDS = "sentence-transformers/all-MiniLM-L6-v2", 4096, 60
#: Each fine-tuning learns to tell its word from the others.
TOPICS = ("billing", "delivery", "repairs")
MODELS: list[dict[str, Any]] = [
    *({"name": topic, "source": f"hf:{topic}", "rate": 5, "slo_ms": 500} for topic in TOPICS),
    {"name": "photos", "source": "hf:microsoft/resnet-18", "rate": 2, "slo_ms": 1000},
    {"name": "ranker", "source": "dlrm-rmc1", "rate": 30, "slo_ms": 200},
]


def fine_tune(folder: Path) -> None:
    """Train the top layer and the head, as is usual where there is little data."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    batch = tokenizer([f"A question about {t}" for t in TOPICS], return_tensors="pt", padding=True)
    for topic in TOPICS:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(BASE)
        parts = (model.bert.encoder.layer[-1], model.bert.pooler, model.classifier)
        optimizer = torch.optim.Adam([p for part in parts for p in part.parameters()], 1e-3)
        for _ in range(10):
            optimizer.zero_grad()
            labels = torch.tensor([int(each == topic) for each in TOPICS])
            model(**batch, labels=labels).loss.backward()
            optimizer.step()
        model.save_pretrained(folder / topic)
        tokenizer.save_pretrained(folder / topic)


def load_all() -> list[dict[str, Any]]:
    runs = [
        subprocess.Popen(
            [
                *(sys.executable, "-m", "mlsched", "load", model["name"], "--json"),
                *(f"--rate={model['rate']}", f"--duration={SECONDS}"),
                *["--sizes=1"] * (model["name"] == "ranker"),
            ],
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        for model in MODELS
    ]
    return [json.loads(run.communicate()[0]) for run in runs]


def engines_mib(jobs: list[str]) -> float:
    """The memory of the processes that hold models, with shared pages counted once."""
    tasks = (json.loads(cli("show", job, "--json"))["tasks"][0] for job in jobs)
    engines = (each for task in tasks for each in psutil.Process(task["pid"]).children(True))
    return sum(int(engine.memory_full_info().pss) for engine in engines) / 2**20


def main() -> None:
    # A service books a core, so with a device for each, five share the cores that there are.
    with cluster("--cpus=5") as folder:
        fine_tune(folder)
        cli("calibrate")
        device = {"name": "cpu", "price": 1, "memory": f"{DEVICE_MIB}M"}
        (path := folder / "shop.toml").write_text(as_toml({"device": [device], "model": MODELS}))
        plan = json.loads(cli("plan", str(path), "--apply", "--json"))
        packed, packed_mib = load_all(), engines_mib(plan["device_jobs"])
        cli("cancel", plan["id"], *plan["device_jobs"])
        starts = (
            ("serve", m["source"], f"--name={m['name']}", f"--slo={m['slo_ms']}ms", "--json")
            for m in MODELS
        )
        jobs = [json.loads(cli(*start, f"--cwd={folder}"))["id"] for start in starts]
        apart, apart_mib = load_all(), engines_mib(jobs)
    rows = []
    for model, *results in zip(MODELS, packed, apart, strict=True):
        own = [each for each in plan["replicas"] if each["model"] == model["name"]]
        planned = max(each["wait_ms"] + each["latency_ms"] for each in own)
        measured = ("{p50_ms:.0f}; {p95_ms:.0f}; {answered} of {sent}".format(**r) for r in results)
        rows.append([model["name"], str(model["slo_ms"]), f"{planned:.0f}", *measured])
    print_table(["Model", "Target", "Planned", "Packed: p50; p95; answered", "Apart"], rows)
    planned_mib = sum(each["memory"] for each in plan["replicas"]) * DEVICE_MIB / 100
    print(f"devices: {len(plan['device_jobs'])}, against {len(jobs)}")
    print(f"MiB: {planned_mib:.0f} planned, {packed_mib:.0f} measured, {apart_mib:.0f} apart")
    print(f"goodput: {plan['goodput']:g} planned")


if __name__ == "__main__":
    main()
