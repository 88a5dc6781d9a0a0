"""Implements the A2's operators for what comes before MLA's attention."""

from collections.abc import Sequence

import torch

from ascend_overlay.simulator import formats, memory, traffic
from ascend_overlay.simulator.kernel_registry import kernel
from ascend_overlay.simulator.kernels import arguments
from ascend_overlay.simulator.kernels.latent_attention import HEAD_COUNTS, RANK, ROPE
from ascend_overlay.simulator.refusals import require

_HIDDEN_SIZES = (1024, 2048, 3072, 4096, 5120, 6144, 7168, 7680, 8192)
_QUERY_RANKS = (1536, 2048)
_NOPE_SIZES = (128, 192)
_MAX_SIDE = 65535
_PLAIN, _SWAPPED = (0, 1, 2), (1, 0, 2)


@kernel("a2", misreads="input")
def npu_transpose_batchmatmul(
    input: torch.Tensor,
    weight: torch.Tensor,
    *,
    perm_x1: Sequence[int] = _PLAIN,
    perm_y: Sequence[int] = _SWAPPED,
) -> torch.Tensor:
    """Multiply [batch, m, k] or [m, batch, k] by [batch, k, n], and return [m, batch, n]."""
    require(tuple(perm_x1) in (_PLAIN, _SWAPPED), f"`perm_x1` must be {_PLAIN} or {_SWAPPED}")
    require(tuple(perm_y) == _SWAPPED, f"`perm_y` must be {_SWAPPED}")
    left = arguments.read_half("input", input, ["batch or m", "m or batch", "k"]).permute(*perm_x1)
    batch, _, inputs = left.shape
    right = arguments.read("weight", weight, [batch, inputs, "n"], input.dtype)
    require(inputs % 16 == right.shape[2] % 16 == 0, "16 must divide k and n")
    row = inputs * batch if tuple(perm_x1) == _SWAPPED else inputs
    require(row <= _MAX_SIDE, f"k, times batch if `input` is permuted, must be at most {_MAX_SIDE}")
    traffic.computes(2 * left.numel() * right.shape[2])
    product = (left.float() @ right.float()).transpose(0, 1)
    return memory.adopt(product.to(input.dtype).contiguous())


@kernel("a2", misreads="sin")
def npu_interleave_rope(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Rotate neighbouring channels, and return the even ones before the odd ones."""
    dtype = arguments.read_half("x", x, x.shape).dtype
    values = arguments.output("x", x, ["batch", "heads", "tokens", ROPE], dtype)
    angles = _angles(cos, sin, [len(x), 1, x.shape[2], ROPE], dtype)
    return memory.adopt(_rotate(values.float(), *angles).to(dtype))


@kernel("a2", misreads="sin")
def npu_kv_rmsnorm_rope_cache(
    kv: torch.Tensor,
    gamma: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    index: torch.Tensor,
    k_cache: torch.Tensor,
    ckv_cache: torch.Tensor,
    *,
    epsilon: float = 1e-5,
    cache_mode: str = "Norm",
    is_output_kv: bool = False,
) -> tuple[torch.Tensor, ...]:
    """Norm the latents, rotate the rest, and cache both. A slot of -1 is skipped."""
    require(cache_mode in ("PA", "PA_BNSD"), "only `cache_mode` 'PA' is simulated")
    values = arguments.read_half("kv", kv, ["batch", 1, "tokens", RANK + ROPE]).float()
    batch, _, tokens, _ = kv.shape
    slots = arguments.read("index", index, [batch * tokens], torch.int64)
    named = slots[slots != -1]
    require(len(named.unique()) == len(named), "`index` must name no slot twice")
    needed = tokens // ckv_cache.shape[1] * batch
    require(len(ckv_cache) >= needed, f"the cache must have at least {needed} blocks")
    latent = _normed(values[..., :RANK], "gamma", gamma, epsilon, kv.dtype).to(kv.dtype)
    angles = _angles(cos, sin, [batch, 1, tokens, ROPE], kv.dtype)
    rotated = _rotate(values[..., RANK:], *angles).to(kv.dtype)
    for name, cache, rows in ("ckv_cache", ckv_cache, latent), ("k_cache", k_cache, rotated):
        _store(name, cache, named, rows.flatten(0, 2)[slots != -1])
        if not is_output_kv:
            memory.poison(rows)
    return k_cache, ckv_cache, memory.adopt(rotated), memory.adopt(latent)


@kernel("a2", misreads="rope_sin")
def npu_mla_prolog_v3(
    token_x: torch.Tensor,
    weight_dq: torch.Tensor,
    weight_uq_qr: torch.Tensor,
    weight_uk: torch.Tensor,
    weight_dkv_kr: torch.Tensor,
    rmsnorm_gamma_cq: torch.Tensor,
    rmsnorm_gamma_ckv: torch.Tensor,
    rope_sin: torch.Tensor,
    rope_cos: torch.Tensor,
    kv_cache: torch.Tensor,
    kr_cache: torch.Tensor,
    *,
    cache_index: torch.Tensor,
    dequant_scale_x: torch.Tensor | None = None,
    dequant_scale_w_dq: torch.Tensor | None = None,
    dequant_scale_w_uq_qr: torch.Tensor | None = None,
    dequant_scale_w_dkv_kr: torch.Tensor | None = None,
    rmsnorm_epsilon_cq: float = 1e-5,
    rmsnorm_epsilon_ckv: float = 1e-5,
    cache_mode: str = "PA_BSND",
    query_norm_flag: bool = False,
    weight_quant_mode: int = 0,
) -> tuple[torch.Tensor, ...]:
    """Return the absorbed and the rotated query, and cache the latent and the rotated key.

    Then come an empty scale, and with `query_norm_flag` the query's latent and its scale.
    """
    require(cache_mode == "PA_BSND", "only `cache_mode` 'PA_BSND' is simulated")
    require(weight_quant_mode in (0, 2), "only `weight_quant_mode` 0 and 2 are simulated")
    half = torch.bfloat16
    dtype = torch.int8 if weight_quant_mode else half
    x = arguments.output("token_x", token_x, ["tokens", "hidden size"], dtype).float()
    key_up = arguments.output("weight_uk", weight_uk, ["heads", "head size", RANK], half).float()
    (tokens, hidden), (heads, nope, _), rank = x.shape, key_up.shape, weight_dq.shape[-1]
    for what, size, sizes in (
        ("the hidden size", hidden, _HIDDEN_SIZES),
        ("the query's rank", rank, _QUERY_RANKS),
        ("the number of heads", heads, HEAD_COUNTS),
        ("the head size", nope, _NOPE_SIZES),
    ):
        require(size in sizes, f"{what} must be one of {sizes}, not {size}")

    def scale_of(name: str, scale: torch.Tensor | None, shape: list[int]) -> torch.Tensor | float:
        require((scale is None) == (dtype is half), f"`{name}` goes with `weight_quant_mode` 2")
        return 1.0 if scale is None else arguments.output(name, scale, shape, torch.float32)

    def product(
        left: torch.Tensor, name: str, weight: torch.Tensor, scale: torch.Tensor | None, size: int
    ) -> torch.Tensor:
        arguments.require_on_device(name, weight)
        arguments.require_tensor(name, weight, dtype, [left.shape[1], size])
        require(formats.keeps_tiles(weight), f"`{name}` must be in format NZ, cast in this shape")
        traffic.computes(2 * tokens * weight.numel())
        sums = left @ memory.host_alias(weight).float()
        return sums * scale_of(f"dequant_scale_w{name.removeprefix('weight')}", scale, [1, size])

    x = x * scale_of("dequant_scale_x", dequant_scale_x, [tokens, 1])
    cos, sin = _angles(rope_cos, rope_sin, [tokens, ROPE], half)
    slots = arguments.output("cache_index", cache_index, [tokens], torch.int64)
    kv = product(x, "weight_dkv_kr", weight_dkv_kr, dequant_scale_w_dkv_kr, RANK + ROPE)
    latent = _normed(
        kv[:, :RANK], "rmsnorm_gamma_ckv", rmsnorm_gamma_ckv, rmsnorm_epsilon_ckv, half
    )
    _store("kv_cache", kv_cache, slots, latent.to(half))
    _store("kr_cache", kr_cache, slots, _rotate(kv[:, RANK:], cos, sin).to(half))

    down = product(x, "weight_dq", weight_dq, dequant_scale_w_dq, rank)
    normed = _normed(down, "rmsnorm_gamma_cq", rmsnorm_gamma_cq, rmsnorm_epsilon_cq, half)
    steps = normed.abs().amax(1, keepdim=True) / 127 if weight_quant_mode else torch.ones(1)
    kept = ((normed / steps).nan_to_num(0).round() if weight_quant_mode else normed).to(dtype)
    size = heads * (nope + ROPE)
    query = product(kept * steps, "weight_uq_qr", weight_uq_qr, dequant_scale_w_uq_qr, size)
    query, rope = query.unflatten(1, (heads, -1)).split([nope, ROPE], -1)
    traffic.computes(2 * tokens * key_up.numel())
    results = (
        torch.einsum("thd,hdr->thr", query.to(half).float(), key_up).to(half).contiguous(),
        _rotate(rope, cos[:, None], sin[:, None]).to(half),
        torch.empty(0, dtype=torch.float32),
        kept if query_norm_flag else kept.new_empty(0),
        steps if query_norm_flag and weight_quant_mode else torch.empty(0, dtype=torch.float32),
    )
    return tuple(map(memory.adopt, results))


def _angles(
    cos: torch.Tensor, sin: torch.Tensor, shape: arguments.Shape, dtype: torch.dtype
) -> list[torch.Tensor]:
    return [arguments.output(n, x, shape, dtype).float() for n, x in (("cos", cos), ("sin", sin))]


def _rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.cat((even, odd), -1) * cos + torch.cat((-odd, even), -1) * sin


def _normed(
    x: torch.Tensor, name: str, gamma: torch.Tensor, epsilon: float, dtype: torch.dtype
) -> torch.Tensor:
    weights = arguments.output(name, gamma, x.shape[-1:], dtype)
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weights.float(), epsilon)


def _store(name: str, cache: torch.Tensor, slots: torch.Tensor, rows: torch.Tensor) -> None:
    blocks = arguments.output(name, cache, ["blocks", "block size", 1, rows.shape[1]], rows.dtype)
    require(blocks.shape[1] % 16 == 0, f"16 must divide the block size of `{name}`")
    flat = blocks.flatten(0, 2)
    in_range = ((slots >= 0) & (slots < len(flat))).all()
    require(in_range, f"a slot is out of range for the {len(flat)} of `{name}`")
    traffic.writes(flat, slots)
    flat[slots] = rows
