import os
import signal
import sys
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")
from mlsched.runtime import checkpoints  # noqa: E402
from mlsched.runtime.noise import NoiseScale  # noqa: E402
from mlsched.torch import Loop  # noqa: E402

DATA = torch.randn(50, 3, generator=torch.Generator().manual_seed(0))


def train(folder=None, during=lambda loop: None, **options):
    """The samples in the order in which they were seen, and the weights."""
    torch.manual_seed(0)
    model, seen = torch.nn.Linear(3, 1), []
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    options = {"batch_size": 8, "epochs": 3, "scheduler": scheduler, **options}
    loop = Loop(model, optimizer, samples=len(DATA), folder=folder, **options)
    try:
        for indices in loop:
            seen += indices.tolist()
            loop.backward((loop.model(DATA[indices]) - 1).pow(2).mean())
            during(loop)
    except SystemExit:
        return seen, None
    return seen, model.state_dict()


@pytest.fixture
def control(tmp_path, monkeypatch):
    monkeypatch.setenv("MLSCHED_CONTROL_DIR", str(tmp_path))
    return tmp_path


def test_a_stop_skips_and_repeats_no_sample(control):
    order, weights = train()
    assert all(sorted(order[n : n + 50]) == list(range(50)) for n in (0, 50, 100))
    stop = control / "stop"
    first, ended = train(control, lambda loop: loop.step == 9 and stop.write_text("preempted"))
    stop.unlink()
    rest, resumed = train(control)
    assert (ended, first + rest) == (None, order)
    torch.testing.assert_close(resumed, weights)


def test_after_an_early_stop_the_code_after_the_loop_runs(control):
    seen, weights = train(control, lambda loop: (control / "stop").write_text("converged"))
    assert (len(seen), weights is None) == (8, False)


def test_passes_that_are_split_to_fit_memory_give_the_same_weights():
    torch.testing.assert_close(train(max_local_batch=3)[1], train()[1])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_during_a_save_resumes_from_the_checkpoint_before(tmp_path):
    if (child := os.fork()) == 0:
        try:
            checkpoints.save(tmp_path, 1, {"weights": torch.ones(2)})

            def die_halfway(state, file):
                file.write(b"PK half")
                file.flush()
                os.kill(os.getpid(), signal.SIGKILL)

            torch.save = die_halfway
            checkpoints.save(tmp_path, 2, {})
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    assert checkpoints.load(tmp_path)["weights"].tolist() == [1, 1]


def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path):
    order, weights = train(tmp_path, save_every=0)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "checkpoint-20.pt",
        "checkpoint-21.pt",
    ]
    (tmp_path / "checkpoint-21.pt").write_bytes(b"PK")
    rest, resumed = train(tmp_path)
    assert rest == order[-2:]
    torch.testing.assert_close(resumed, weights)
    for path in tmp_path.glob("*.pt"):
        path.write_bytes(b"")
    with pytest.raises(RuntimeError, match="no checkpoint"):
        train(tmp_path)


def test_the_noise_scale_is_measured_and_a_larger_batch_counts_for_more(control, monkeypatch):
    monkeypatch.setenv("MLSCHED_MIN_BATCH", "16")
    monkeypatch.setenv("MLSCHED_BATCH", "16")
    # Each sample's gradient is the sample: a mean of norm 1, and a variance of 50 in all.
    data = 1 / 200**0.5 + 0.5 * torch.randn(8000, 200, generator=torch.Generator().manual_seed(0))
    model, sizes = torch.nn.Linear(200, 1, bias=False), []
    loop = Loop(
        model, torch.optim.SGD(model.parameters(), lr=0), samples=8000, batch_size=1, epochs=1
    )
    for indices in loop:
        loop.backward(loop.model(data[indices]).mean())
        sizes.append(len(indices))
        if loop.step == 300:
            assert loop._noise.samples == pytest.approx(50, rel=0.3)
            (control / "batch").write_text("64")
    # At 64 a step is worth about 2.3 at 16, so the last 200 take about 86.
    assert 64 * 70 < sum(sizes) - 16 * 301 < 64 * 105


def test_numpy_numbers_are_saved_and_what_could_not_be_read_back_is_refused(tmp_path):
    numpy = pytest.importorskip("numpy")
    with pytest.raises(TypeError, match="could not be read back"):
        checkpoints.save(tmp_path, 1, {"place": tmp_path})
    checkpoints.save(tmp_path, 1, {"groups": [{"lr": numpy.cos(0.0)}]})
    assert checkpoints.load(tmp_path) == {"groups": [{"lr": 1.0}]}


def test_batch_normalisation_never_gets_one_sample(monkeypatch):
    monkeypatch.setenv("MLSCHED_MIN_BATCH", "7")
    monkeypatch.setenv("MLSCHED_BATCH", "7")
    model = torch.nn.BatchNorm1d(3)
    loop = Loop(
        model, torch.optim.SGD(model.parameters(), lr=0), samples=50, batch_size=7, epochs=2
    )
    for indices in loop:
        loop.backward(loop.model(DATA[indices]).mean())
    assert loop.step == loop.steps


def test_a_rank_chooses_its_gpu_before_it_joins_the_others(monkeypatch):
    calls, card = [], torch.device("cuda:1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    monkeypatch.setattr(torch.distributed, "init_process_group", sys.exit)
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model.parameters = lambda: iter([SimpleNamespace(device=card)])
    with pytest.raises(SystemExit, match="nccl"):
        Loop(model, optimizer, samples=8, batch_size=2, epochs=1)
    assert calls == [card]


def test_a_gradient_that_grows_or_is_lost_in_noise_does_not_get_the_full_gain():
    noise, draws = NoiseScale(), torch.Generator().manual_seed(0)
    scales = []
    for _ in range(400):  # a true noise scale of 200, measured with batches of 8 and 16
        first, second = 0.1 + 1.414 * torch.randn(2, 100, generator=draws) / 8**0.5
        squares = (float(each.pow(2).sum()) for each in (first, (first + second) / 2))
        noise.add(next(squares), 8, next(squares), 16)
        scales.append(noise.samples)
    assert max(scales[20:]) < 2000
    assert noise.gain(1024, 16, square_now=1.2) > 5
    assert noise.gain(1024, 16, square_now=120) < 1.2
