"""Optuna chooses the trials and prunes them; mlsched runs each as a job.

pip install optuna && python optuna_search.py --trials 20 --parallel 4
"""

import argparse
import sys
import time
from pathlib import Path

import optuna

from mlsched import Client


def objective(trial: optuna.Trial, client: Client, epochs: int) -> float:
    command = [
        *(sys.executable, str(Path(__file__).with_name("svm.py")), f"--epochs={epochs}"),
        f"--lr={trial.suggest_float('lr', 1e-5, 1, log=True)}",
        f"--batch-size={trial.suggest_categorical('batch_size', [16, 32, 64, 128])}",
    ]
    job = client.submit(command, name=f"trial {trial.number}", metric="val_acc", steps=epochs)
    scores: list[float] = []
    try:
        while True:
            has_ended = job.refresh().finished_at is not None
            for point in job.metrics()[len(scores) :]:
                scores.append(point["val_acc"])
                trial.report(point["val_acc"], point["step"])
            if has_ended:
                break
            if trial.should_prune():
                raise optuna.TrialPruned
            time.sleep(0.5)
    finally:
        job.cancel()  # which leaves a finished job as it is
    if job.state != "succeeded":
        raise RuntimeError(f"{job.id} {job.state}: {job.message}")
    return max(scores)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--parallel", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=100)
    options = parser.parse_args()
    pruner = optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=options.epochs // 10)
    study = optuna.create_study(direction="maximize", pruner=pruner)
    with Client() as client:
        study.optimize(
            lambda trial: objective(trial, client, options.epochs),
            n_trials=options.trials,
            n_jobs=options.parallel,
            catch=RuntimeError,
        )
    print(f"best val_acc {study.best_value:.4f} with {study.best_params}")


if __name__ == "__main__":
    main()
