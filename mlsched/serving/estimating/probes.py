"""Single operators at random sizes, with which a device is calibrated."""

import math
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

aten = torch.ops.aten
#: An operator, and what makes its arguments.
Probe = tuple[Any, Callable[[], tuple[Any, ...]]]
POOL_ELEMENTS = 64 << 20


class TooLarge(Exception):
    pass


class Probes:
    def __init__(self, device: str) -> None:
        self._device, self._draw = device, random.Random(0)
        self._pool, self._used = torch.rand(POOL_ELEMENTS, device=device).sub_(0.5).mul_(0.2), 0
        pointwise = partial(partial, self._elementwise)
        #: Each kind of probe, with its share of the samples.
        self._kinds: dict[Callable[[], Probe], int] = {
            self._linear: 10,
            self._bmm: 4,
            partial(self._convolution, (3, 3, 3, 5, 7)): 10,
            partial(self._convolution, (1,)): 6,
            partial(self._convolution, (3, 3, 5, 7), depthwise=True): 4,
            partial(self._recurrent, aten.lstm.input, 4): 4,
            partial(self._recurrent, aten.gru.input, 3): 4,
            self._attention: 4,
            self._batch_norm: 3,
            self._layer_norm: 2,
            self._softmax: 2,
            partial(self._pooling, aten.max_pool2d.default): 2,
            partial(self._pooling, aten.avg_pool2d.default): 1,
            self._reduction: 3,
            self._lookup: 2,
            self._bags: 4,
            pointwise(aten.relu.default, aten.relu_.default, aten.hardtanh_.default): 3,
            self._arithmetic: 4,
            pointwise(aten.gelu.default): 1,
            pointwise(aten.sigmoid.default, aten.silu.default): 1,
            pointwise(aten.tanh.default): 1,
            self._remainder: 1,
            self._copy: 3,
            self._view: 1,
        }

    def turn(self) -> list[Callable[[], Probe]]:
        """Every kind, as often as its share says, in a random order."""
        kinds = [kind for kind, share in self._kinds.items() for _ in range(share)]
        return self._draw.sample(kinds, len(kinds))

    def make(self, kind: Callable[[], Probe]) -> Probe:
        self._used = 0
        return kind()

    def run_others(self) -> None:
        """Run other operators to cool the processor's caches, as a model's other layers do."""
        small = self._pool[-4096:].view(64, 64)
        joined = torch.cat([torch.nn.functional.linear(small, small, small[0]).relu(), small + 1])
        torch.nn.functional.layer_norm(joined, (64,)).softmax(1).sum(0).sigmoid()

    def _size(self, low: float, high: float) -> int:
        return round(math.exp(self._draw.uniform(math.log(low), math.log(high))))

    def _width(self, low: int, high: int) -> int:
        """Draw a layer's width, which is usually a multiple of a power of two."""
        size = self._size(low, high)
        step = max(1, 2 ** (size.bit_length() - self._draw.choice((1, 2, 3))))
        return round(size / step) * step

    def _tensor(self, *shape: int) -> torch.Tensor:
        start, count = self._used, math.prod(shape)
        self._used += count + -count % 64
        if self._used > POOL_ELEMENTS:
            raise TooLarge
        return self._pool[start : start + count].view(shape)

    def _ids(self, rows: int, *shape: int) -> torch.Tensor:
        return torch.randint(rows, shape, device=self._device)

    def _image(self, channels: int) -> torch.Tensor:
        side = self._size(2, 224)
        return self._tensor(self._size(0.6, 160), channels, side, side)

    def _linear(self) -> Probe:
        rows, inner, columns = self._size(0.6, 16384), self._width(16, 4096), self._width(1, 16384)
        args = self._tensor(rows, inner), self._tensor(columns, inner), self._tensor(columns)
        return aten.linear.default, lambda: args

    def _bmm(self) -> Probe:
        count, (rows, inner, columns) = self._size(1, 2048), (self._width(4, 512) for _ in "mkn")
        args = self._tensor(count, rows, inner), self._tensor(count, inner, columns)
        return aten.matmul.default, lambda: args

    def _convolution(self, windows: tuple[int, ...], depthwise: bool = False) -> Probe:
        is_first = not depthwise and len(windows) > 1 and self._draw.random() < 0.2
        depth = self._draw.choice((1, 3)) if is_first else self._width(16, 1024)
        width, groups = (depth, depth) if depthwise else (self._width(16, 1024), 1)
        window, stride = self._draw.choice(windows), self._draw.choice((1, 1, 2))
        image, weight = self._image(depth), self._tensor(width, depth // groups, window, window)
        args = image, weight, None, [stride] * 2, [window // 2] * 2, [1, 1], groups
        return aten.conv2d.default, lambda: args

    def _recurrent(self, operator: Any, gates: int) -> Probe:
        batch, steps, layers = self._size(0.6, 160), self._size(8, 200), self._draw.randint(1, 3)
        inner, hidden, ways = self._width(16, 512), self._width(32, 768), self._draw.choice((1, 2))
        weights = [
            self._tensor(gates * hidden, *width)
            for depth in [inner] * ways + [hidden * ways] * ways * (layers - 1)
            for width in ((depth,), (hidden,), (), ())
        ]
        state = self._tensor(layers * ways, batch, hidden)
        given = self._tensor(batch, steps, inner), [state, state] if gates == 4 else state, weights
        return operator, lambda: (*given, True, layers, 0.0, False, ways == 2, True)

    def _attention(self) -> Probe:
        shape = self._size(1, 160), self._size(1, 16), self._width(8, 512), self._width(16, 128)
        args = *(self._tensor(*shape) for _ in "qkv"), None, 0.0, self._draw.random() < 0.3
        return aten.scaled_dot_product_attention.default, lambda: args

    def _batch_norm(self) -> Probe:
        channels = self._width(16, 2048)
        is_flat = self._draw.random() < 0.15
        image = self._tensor(self._size(1, 1024), channels) if is_flat else self._image(channels)
        args = image, *[self._tensor(channels).abs()] * 4, False, 0.1, 1e-5, True
        return aten.batch_norm.default, lambda: args

    def _layer_norm(self) -> Probe:
        width = self._width(32, 4096)
        args = self._tensor(self._size(1, 65536), width), [width], *[self._tensor(width)] * 2
        return aten.layer_norm.default, lambda: args

    def _softmax(self) -> Probe:
        rows = self._tensor(self._size(1, 131072), self._size(2, 32768))
        return aten.softmax.int, lambda: (rows, 1)

    def _pooling(self, operator: Any) -> Probe:
        window, stride = self._draw.choice((2, 3)), self._draw.choice((1, 2, 2))
        args = self._image(self._width(16, 512)), [window] * 2, [stride] * 2, [window - 2] * 2
        return operator, lambda: args

    def _reduction(self) -> Probe:
        inner = self._draw.choice((1, self._width(8, 1024)))
        given = self._tensor(self._size(1, 131072), self._size(2, 1024), inner)
        return self._draw.choice((aten.sum.dim_IntList, aten.mean.dim)), lambda: (given, [1])

    def _table(self) -> torch.Tensor:
        return self._tensor(self._size(1000, 2e6), self._width(8, 1024))

    def _lookup(self) -> Probe:
        table, count = self._table(), self._size(1, 65536)
        return aten.embedding.default, lambda: (table, self._ids(len(table), count))

    def _bags(self) -> Probe:
        table, bags, each = self._table(), self._size(1, 32768), self._size(0.6, 128)
        starts = torch.arange(bags, device=self._device) * each
        return aten.embedding_bag.default, lambda: (
            table,
            self._ids(len(table), bags * each),
            starts,
        )

    def _rows(self) -> torch.Tensor:
        width = self._width(16, 1024)
        return self._tensor(max(1, self._size(64, 32e6) // width), width)

    def _elementwise(self, *operators: Any) -> Probe:
        given = self._rows().clone()
        return self._draw.choice(operators), lambda: (given,)

    def _arithmetic(self) -> Probe:
        given = self._rows().clone()
        other = self._tensor(*self._draw.choice((given.shape, given.shape, given.shape[1:])))
        operator = self._draw.choice((aten.add.Tensor, aten.mul.Tensor, aten.add_.Tensor))
        return operator, lambda: (given, other)

    def _remainder(self) -> Probe:
        ids = self._ids(2**31 - 1, self._size(1, 16384), self._size(1, 128)).int()
        return aten.remainder.Tensor, lambda: (ids, ids[:, :1] // 1000 + 1)

    def _copy(self) -> Probe:
        given, way = self._rows(), self._draw.random()
        if way < 0.5:
            parts = [given, self._tensor(*given.shape)]
            return aten.cat.default, lambda: (parts, 1)
        strided = given.t() if way < 0.6 else given[:, : given.shape[1] // 2]
        return aten.contiguous.default, lambda: (strided,)

    def _view(self) -> Probe:
        given = self._tensor(8, 8)
        return aten.transpose.int, lambda: (given, 0, 1)
