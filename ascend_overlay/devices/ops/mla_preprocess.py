"""Defines what comes before MLA's attention: as separate operators, and as one prolog."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ascend_overlay.devices.kernels import Pair, QuantWeight
from ascend_overlay.devices.mla import (
    Angles,
    ByHeadKernel,
    Destination,
    Norm,
    PrologKernel,
    PrologShape,
    PrologWeights,
    Queries,
    RotateKernel,
    WriteKernel,
)
from ascend_overlay.devices.mla_cache import CacheOrder, Slots
from ascend_overlay.devices.native import mla_preprocess as native
from ascend_overlay.devices.op import Op, Outcome, Resolver
from ascend_overlay.devices.ops.norm import RMS_NORM
from ascend_overlay.devices.ops.quantized import DYNAMIC_LINEAR
from ascend_overlay.devices.ops.samples import NUM_TOKENS, Samples
from ascend_overlay.devices.shapes import MLAShape, RowShape, SampleModel

_EPSILONS = 0.25, 0.75  # large enough that ignoring or swapping them shows
_SELFTEST_QUERY_RANK = 1536


class _Step:
    """Makes up the tokens' angles and slots, and works out what a kernel should make of them."""

    def __init__(self, samples: Samples, shape: MLAShape, num_tokens: int) -> None:
        self._samples, self._shape = samples, shape
        turns = samples.random(num_tokens, shape.rope_size // 2)
        self._turns = torch.polar(torch.ones_like(turns), turns)[:, None]
        parts = self._turns.real, self._turns.imag
        self.angles = Angles(*(samples.put(x[:, 0].repeat(1, 2)) for x in parts))
        # A fifth of the tokens are padding, whose slot is 0.
        self._num_real = num_tokens - num_tokens // 5
        self._slots = samples.permutation(2 * shape.block_size)[:num_tokens] + shape.block_size
        self._slots[self._num_real :] = 0

    def destination(self) -> Destination:
        samples, shape = self._samples, self._shape
        cache = [samples.device.allocate_blocks(3, page).zero_() for page in shape.pages]
        return Destination(cache, Slots(samples.move(self._slots), shape.block_size), self.angles)

    def rotated(self, x: Tensor) -> Tensor:
        turned = torch.view_as_real(torch.complex(x[..., ::2], x[..., 1::2]) * self._turns)
        in_halves = CacheOrder.of(self._samples.device, self._shape).in_halves
        return (turned.mT if in_halves else turned).flatten(2)

    def keys(self, kv: Tensor, norm: Norm) -> Pair:
        rank = self._shape.rank
        return _normed(kv[:, :rank], norm), self.rotated(kv[:, None, rank:])

    def compare_cache(self, to: Destination, keys: Pair) -> Outcome:
        """Read every slot beyond block 0 back, so that a stray write shows."""
        size, real = self._shape.block_size, slice(self._num_real)
        outcome = []
        for blocks, rows in zip(to.cache, keys, strict=True):
            expected = torch.zeros(3 * size, rows.shape[-1])
            expected[self._slots[real]] = rows[real].flatten(1)
            outcome.append((blocks.flatten(0, -2)[size:], expected[size:]))
        return outcome


def _normed(x: Tensor, norm: Norm) -> Tensor:
    return x / ((x * x).mean(-1, keepdim=True) + norm.epsilon).sqrt() * norm.weight


def _put_norm(samples: Samples, norm: Norm) -> Norm:
    return norm._replace(weight=samples.put(norm.weight))


def _trial_by_head(samples: Samples, shape: MLAShape, kernel: ByHeadKernel) -> Outcome:
    """Run both of a layer's products, on the strided inputs that it has."""
    outcome = []
    for inputs, outputs in (shape.nope_size, shape.rank), (shape.rank, shape.value_size):
        x = samples.random(NUM_TOKENS, shape.num_heads, inputs + shape.rope_size)
        weight = samples.random(shape.num_heads, inputs, outputs)
        expected = torch.einsum("thk,hkn->thn", x[..., :inputs], weight)
        on_device = samples.put(x)[..., :inputs], samples.put(weight)
        outcome.append((kernel(*on_device), expected))
        outcome.append((kernel(on_device[0][:1].contiguous(), on_device[1]), expected[:1]))
    return outcome


def _trial_rotate(samples: Samples, shape: MLAShape, kernel: RotateKernel) -> Outcome:
    step = _Step(samples, shape, NUM_TOKENS)
    inputs = (samples.random(NUM_TOKENS, heads, shape.rope_size) for heads in (shape.num_heads, 1))
    return [(kernel(samples.put(x), step.angles), step.rotated(x)) for x in inputs]


def _trial_write(samples: Samples, shape: MLAShape, kernel: WriteKernel) -> Outcome:
    outcome = []
    norm = Norm(samples.random(shape.rank), _EPSILONS[0])
    for num_tokens in NUM_TOKENS, 4, 1:
        step = _Step(samples, shape, num_tokens)
        kv, to = samples.random(num_tokens, shape.rank + shape.rope_size), step.destination()
        found, expected = kernel(samples.put(kv), _put_norm(samples, norm), to), step.keys(kv, norm)
        outcome += step.compare_cache(to, expected)
        outcome += [(x[:4], y[:4]) for x, y in zip(found, expected, strict=True)]  # no padding
    return outcome


def _trial_prolog(samples: Samples, shape: PrologShape, kernel: PrologKernel) -> Outcome:
    mla, hidden, rank = shape.mla, shape.hidden_size, shape.query_rank
    head = [mla.nope_size, mla.rope_size]
    sizes = (rank, hidden), (mla.num_heads * sum(head), rank), (mla.rank + mla.rope_size, hidden)
    (query_down, query_up, kv_down), matrices = zip(
        *(_matrix(samples, *size, shape.int8) for size in sizes), strict=True
    )
    key_up = samples.random(mla.num_heads, mla.nope_size, mla.rank)
    query_norm, kv_norm = map(Norm, (samples.random(rank), samples.random(mla.rank)), _EPSILONS)
    packed = [kernel.prepack(matrix.to(samples.device.torch_device)) for matrix in matrices]
    weights = PrologWeights(
        query_down=packed[0],
        query_up=packed[1],
        kv_down=packed[2],
        key_up=samples.put(key_up),
        query_norm=_put_norm(samples, query_norm),
        kv_norm=_put_norm(samples, kv_norm),
    )
    outcome = []
    for num_tokens in NUM_TOKENS, 1:
        step, x = _Step(samples, mla, num_tokens), samples.random(num_tokens, hidden)
        to = step.destination()
        found = kernel.apply(samples.put(x), weights, to)
        kv, latent = x @ kv_down.T, _normed(x @ query_down.T, query_norm)
        query, rope = (latent @ query_up.T).unflatten(1, (mla.num_heads, -1)).split(head, -1)
        outcome.append((found.absorbed, torch.einsum("thd,hdr->thr", query, key_up)))
        outcome.append((found.rotated, step.rotated(rope)))
        outcome.append((kernel.linear(samples.put(x), weights.kv_down), kv))
        outcome += step.compare_cache(to, step.keys(kv, kv_norm))
        if mla.top_k:
            assert found.latent is not None
            outcome.append((found.latent, latent))
    return outcome


def _matrix(samples: Samples, outputs: int, inputs: int, int8: bool) -> tuple[Tensor, QuantWeight]:
    """Return a matrix in float32, and as a layer on the host holds it."""
    values = samples.random(outputs, inputs, scale=inputs**-0.5)
    if not int8:
        return values, QuantWeight(values.to(samples.dtype), torch.ones(0))
    scale = values.abs().amax(1, keepdim=True) / 127
    whole = values.div_(scale).round_()
    return whole * scale, QuantWeight(whole.to(torch.int8), scale.flatten())


def _native_write(resolver: Resolver, shape: MLAShape) -> WriteKernel:
    rms_norm = resolver.resolve(RMS_NORM, RowShape(shape.dtype, shape.rank))
    rotate = resolver.resolve(MLA_ROTATE, shape)

    def write(kv: Tensor, norm: Norm, to: Destination) -> Pair:
        latent, key_rope = kv.split([shape.rank, shape.rope_size], -1)
        return native.write_normed(rotate, rms_norm(latent, *norm), key_rope, to)

    return write


def _native_prolog(resolver: Resolver, shape: PrologShape) -> PrologKernel:
    """Put the prolog together from the separate operators, each with its own best kernel."""
    mla = shape.mla
    rms_norm = resolver.resolve(RMS_NORM, RowShape(shape.dtype, shape.query_rank))
    by_head, rotate = resolver.resolve(MLA_BY_HEAD, mla), resolver.resolve(MLA_ROTATE, mla)
    write = resolver.resolve(MLA_WRITE, mla)
    prepack: Callable[[QuantWeight], QuantWeight] = _as_it_is
    linear: Callable[[Tensor, QuantWeight], Tensor] = _float_linear
    if shape.int8:
        product = resolver.resolve(DYNAMIC_LINEAR, RowShape(shape.dtype, shape.hidden_size))
        prepack, linear = product.prepack, product.apply

    def apply(x: Tensor, weights: PrologWeights, to: Destination) -> Queries:
        write(linear(x, weights.kv_down), weights.kv_norm, to)
        latent = rms_norm(linear(x, weights.query_down), *weights.query_norm)
        heads = linear(latent, weights.query_up).unflatten(1, (mla.num_heads, -1))
        query, rope = heads.split([mla.nope_size, mla.rope_size], -1)
        return Queries(by_head(query, weights.key_up), rotate(rope, to.angles), latent)

    return PrologKernel(prepack, linear, apply)


def _as_it_is(matrix: QuantWeight) -> QuantWeight:
    return matrix


def _float_linear(x: Tensor, matrix: QuantWeight) -> Tensor:
    return functional.linear(x, matrix.weight)


def _dense(model: SampleModel) -> MLAShape | None:
    return None if model.indexer else model.mla


def _prolog_shape(model: SampleModel) -> PrologShape | None:
    int8 = model.int8_cache  # such a model has int8 weights too
    return model.mla and PrologShape(model.mla, model.hidden_size, _SELFTEST_QUERY_RANK, int8)


MLA_BY_HEAD = Op[MLAShape, ByHeadKernel](
    role="latent_projection",
    native=lambda resolver, shape: native.by_head,
    trial=_trial_by_head,
    selftest_shape=_dense,
    native_allows_graphs=True,
)
MLA_ROTATE = Op[MLAShape, RotateKernel](
    role="latent_rotary",
    native=lambda resolver, shape: partial(
        native.rotate, CacheOrder.of(resolver.device, shape).in_halves
    ),
    trial=_trial_rotate,
    selftest_shape=_dense,
    native_allows_graphs=True,
)
# Not for int8 latents.
MLA_WRITE = Op[MLAShape, WriteKernel](
    role="latent_write",
    native=_native_write,
    trial=_trial_write,
    selftest_shape=_dense,
    native_allows_graphs=True,
)
MLA_PROLOG = Op[PrologShape, PrologKernel](
    role="latent_prolog",
    native=_native_prolog,
    trial=_trial_prolog,
    selftest_shape=_prolog_shape,
    native_allows_graphs=True,
    optional=True,
)
