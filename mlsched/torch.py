"""A training loop that can stop at any step, and go on with another number of workers.

loop = Loop(model, optimizer, samples=len(x), batch_size=64, epochs=10)
for indices in loop:
    loop.backward(criterion(loop.model(x[indices]), y[indices]))
"""

import math
import os
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from mlsched.runtime import checkpoints
from mlsched.runtime.noise import NoiseScale
from mlsched.runtime.reporting import FINAL_STOPS, read_control, report, should_stop

__all__ = ["Loop"]

#: Where the batch size may change, every so many steps is split in two to measure the noise.
_MEASURE_EVERY = 4
_REPORT_SECONDS = 0.2


@dataclass
class _Position:
    iteration: int = 0
    epoch: int = 0
    #: The position in the epoch's order of samples.
    offset: int = 0
    #: In steps at the base batch size.
    progress: float = 0.0


class Loop:
    """Yields this worker's sample indices. Pass their mean loss to `backward` each time.

    `batch_size` is global, so the result does not depend on the number of workers. The loop joins
    the process group, resumes, steps the optimizer, reports, and saves every `save_every` seconds
    and when asked to stop. `state` holds further objects with a `state_dict`, to be saved too.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        samples: int,
        batch_size: int,
        epochs: int,
        seed: int = 0,
        max_local_batch: int | None = None,
        scheduler: torch.optim.lr_scheduler.LRScheduler | None = None,
        state: Mapping[str, Any] | None = None,
        folder: str | os.PathLike[str] | None = None,
        save_every: float = 300.0,
    ) -> None:
        if min(samples, batch_size, epochs, 1 if max_local_batch is None else max_local_batch) < 1:
            raise ValueError("samples, batch_size, epochs and max_local_batch must be at least 1")
        if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise TypeError("step a ReduceLROnPlateau yourself, and pass it in `state` to be saved")
        self._normalises = any(isinstance(each, _BatchNorm) for each in model.modules())
        self._device = next(model.parameters()).device
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # or NCCL would send every rank's objects by GPU 0
        if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            dist.init_process_group("nccl" if self._device.type == "cuda" else "gloo")
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.workers = dist.get_world_size() if dist.is_initialized() else 1
        self._adapts = "MLSCHED_MIN_BATCH" in os.environ
        self._base = int(os.environ.get("MLSCHED_MIN_BATCH", batch_size))
        self.batch_size = int(os.environ["MLSCHED_BATCH"]) if self._adapts else batch_size
        #: The whole run, in the unit in which it reports. This is what `--steps` should be.
        self.steps = epochs * math.ceil(samples / self._base)
        self._samples, self._seed, self._max_local = samples, seed, max_local_batch
        self._optimizer, self._scheduler = optimizer, scheduler
        self._saved = {**(state or {}), "model": model, "optimizer": optimizer}
        if scheduler:
            self._saved["scheduler"] = scheduler
        folder = folder or os.environ.get("MLSCHED_CHECKPOINT_DIR")
        self._folder, self._save_every = Path(folder) if folder else None, save_every
        self._at, self._noise = _Position(), NoiseScale()
        self._resume()
        #: What to call for the forward pass.
        self.model = DistributedDataParallel(model) if self.workers > 1 else model
        self._weight, self._losses = 0.0, list[torch.Tensor]()
        self._order = (-1, torch.empty(0))

    @property
    def step(self) -> int:
        return int(self._at.progress)

    @property
    def epoch(self) -> int:
        return self._at.epoch

    def backward(self, loss: torch.Tensor) -> None:
        self._losses.append(loss.detach().float() * self._weight)
        # DistributedDataParallel averages over workers, whose shares may differ.
        (loss * (self._weight * self.workers)).backward()  # type: ignore[no-untyped-call]

    def __iter__(self) -> Iterator[torch.Tensor]:
        at, should_end = self._at, False
        saved_at = reported_at = time.monotonic()
        since_report: list[float] = []
        should_stop()  # tells the supervisor to ask before it signals
        while at.progress < self.steps - 1e-6 and not should_end:
            batch = self._next_batch()
            small = yield from self._passes(batch)
            loss, should_end, asked_batch, gain = self._agree(len(batch), small)
            self._update(gain)
            at.offset += len(batch)
            if at.offset == self._samples:
                at.epoch, at.offset = at.epoch + 1, 0
            since_report.append(loss)
            now, is_last = time.monotonic(), should_end or at.progress >= self.steps - 1e-6
            if self.rank == 0 and (is_last or now - reported_at >= _REPORT_SECONDS):
                self._report(since_report, now - reported_at)
                since_report, reported_at = [], now
            elif self.rank:
                since_report.clear()
            self.batch_size = asked_batch
            if is_last or now - saved_at >= self._save_every:
                self.save()
                reported_at += (saved_at := time.monotonic()) - now
        if should_end:
            self._leave()

    def save(self) -> None:
        """Save a checkpoint. Only the first worker writes, so others need not share its folder."""
        if self.rank == 0 and self._folder:
            objects = {name: each.state_dict() for name, each in self._saved.items()}
            content = {"objects": objects, "at": asdict(self._at), "noise": asdict(self._noise)}
            checkpoints.save(self._folder, self._at.iteration, {"format": 1, **content})

    def _resume(self) -> None:
        found = [checkpoints.load(self._folder) if self.rank == 0 and self._folder else None]
        if self.workers > 1:
            dist.broadcast_object_list(found, src=0)
        if saved := found[0]:
            for name, each in self._saved.items():
                each.load_state_dict(saved["objects"][name])
            self._at, self._noise = _Position(**saved["at"]), NoiseScale(**saved["noise"])

    def _next_batch(self) -> torch.Tensor:
        at = self._at
        if self._order[0] != at.epoch:
            generator = torch.Generator().manual_seed(hash((self._seed, at.epoch)))
            self._order = (at.epoch, torch.randperm(self._samples, generator=generator))
        return self._order[1][at.offset : at.offset + self.batch_size]

    def _passes(self, batch: torch.Tensor) -> Generator[torch.Tensor, None, tuple[float, int]]:
        """Yield micro-batches. Returns the first's squared gradient norm and size, if measured."""
        torch.manual_seed(hash((self._seed, self._at.iteration, self.rank)))
        self._optimizer.zero_grad()
        self._losses.clear()
        share = math.ceil(len(batch) / self.workers)
        measures = self._adapts and self._at.iteration % _MEASURE_EVERY == 0
        # Batch normalisation needs two samples in each pass.
        measures = measures and len(batch) == self.batch_size >= 4 * self.workers
        count = max(math.ceil(share / (self._max_local or share)), 2 if measures else 1)
        small = (0.0, 0)
        for index, part in enumerate(batch[self.rank :: self.workers].tensor_split(count)):
            self._weight, is_last = len(part) / len(batch), index == count - 1
            model = self.model
            local = isinstance(model, DistributedDataParallel) and not is_last
            with model.no_sync() if local else nullcontext():  # type: ignore[operator]
                # A worker with no share still takes part in the exchange, with no weight.
                given = part if len(part) else batch[:1]
                yield given.repeat(2) if len(given) == 1 and self._normalises else given
            if len(self._losses) != index + 1:
                raise RuntimeError("call loop.backward(loss) once for each batch of the loop")
            if measures and index == 0:
                small = (self._squared_norm() / (self._weight * self.workers) ** 2, len(part))
        return small

    def _squared_norm(self) -> float:
        gradients = (p.grad for p in self.model.parameters() if p.grad is not None)
        return float(sum(gradient.float().pow(2).sum() for gradient in gradients))

    def _agree(self, batch: int, small: tuple[float, int]) -> tuple[float, bool, int, float]:
        """Exchange once, so that all workers stop or change the batch size at the same step."""
        asked = int(read_control("batch") or self.batch_size) if self._adapts else self.batch_size
        square = self._squared_norm() if small[1] or batch > self._base else 0.0
        firsts = (asked, square) if self.rank == 0 else (0, 0)
        own = [float(sum(self._losses)), should_stop(), *firsts, *small]
        totals = torch.tensor(own, dtype=torch.float64, device=self._device)
        if self.workers > 1:
            dist.all_reduce(totals)
        loss, stops, asked_batch, square, squares, sizes = totals.tolist()
        gain = self._noise.gain(batch, self._base, square) if batch > self._base else 1.0
        if sizes:
            self._noise.add(squares / self.workers, sizes / self.workers, square, batch)
        return loss, stops > 0, int(asked_batch), gain

    def _update(self, gain: float) -> None:
        """Step the optimizer, with the learning rate scaled by the gain, as in AdaScale."""
        groups = self._optimizer.param_groups
        rates = [group["lr"] for group in groups]
        # Optimizers that divide by the gradient's size get part of that by themselves.
        scale = gain if isinstance(self._optimizer, torch.optim.SGD) else math.sqrt(gain)
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate * scale
        self._optimizer.step()
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
        before = self.step
        self._at.iteration, self._at.progress = self._at.iteration + 1, self._at.progress + gain
        for _ in range(min(self.step, self.steps) - before):
            if self._scheduler:
                self._scheduler.step()

    def _report(self, losses: list[float], seconds: float) -> None:
        speed = {"iteration_seconds": seconds / len(losses), "batch_size": self.batch_size}
        measured = {**speed, "noise_scale": self._noise.samples} if self._adapts else {}
        report(step=min(self._at.progress, self.steps), loss=sum(losses) / len(losses), **measured)

    def _leave(self) -> None:
        """Once the first worker has saved: exit, unless the stop means that the work is done."""
        cause = read_control("stop")
        is_over = torch.tensor([float(cause in FINAL_STOPS)], device=self._device)
        if self.workers > 1:
            dist.all_reduce(is_over)
        if not is_over.item():
            if self.workers > 1:
                dist.destroy_process_group()
            raise SystemExit(0)
