"""Builds valid attention calls, each with its expected result computed plainly in float32."""

import math

import torch

DECODE = "_npu_paged_attention"
SPLITFUSE = "_npu_paged_attention_splitfuse"
SPLITFUSE_V2 = "_npu_paged_attention_splitfuse_v2"
FLASH = "_npu_flash_attention"
FLASH_V3 = "_npu_flash_attention_v3"
WRITE = "_npu_reshape_and_cache"
SCALE = 0.2


def halves(*shape):
    return torch.randn(shape).half()


def ints(values, device="npu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def nz(tensor):
    import torch_npu

    return torch_npu.npu_format_cast(tensor.npu(), 29)


def tiled(mask):
    padded = torch.nn.functional.pad(mask, (0, -mask.shape[1] % 16, 0, -mask.shape[0] % 16))
    return nz(torch.stack(padded.half().split(16, dim=1))[None])


def causal(tokens, context, columns=None, hidden=-math.inf):
    positions = torch.arange(context - tokens, context)[:, None]
    return torch.where(torch.arange(columns or context) > positions, hidden, 0.0).half()


def plain_attention(query, key, value, mask):
    group = query.shape[1] // key.shape[1]
    key, value = (t.float().repeat_interleave(group, dim=1) for t in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.float(), key) * SCALE + mask
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)


def assert_near(result, expected):
    torch.testing.assert_close(result.cpu().float(), expected.float(), atol=2e-3, rtol=2e-3)


def fill_cache(sequences, table, block_size):
    """Lay out tokens by the documented address. Every other slot holds NaN."""
    width = sequences[0][0].numel()
    cache = torch.full((table.numel(), width // 16, block_size, 16), math.nan).half()
    for row, sequence in zip(table.tolist(), sequences, strict=True):
        for position, token in enumerate(sequence):
            cache[row[position // block_size], :, position % block_size] = token.view(-1, 16)
    return nz(cache)


def paged_call(name, lengths=(5, 1, 20), contexts=(37, 16, 20), *, mask_for=causal, **sizes):
    defaults = {"heads": 4, "kv_heads": 2, "head_size": 32, "block_size": 16}
    heads, kv_heads, head_size, block_size = (defaults | sizes).values()
    lengths = [1] * len(contexts) if name == DECODE else lengths
    queries = [halves(length, heads, head_size) for length in lengths]
    keys, values = ([halves(n, kv_heads, head_size) for n in contexts] for _ in range(2))
    rows = [mask_for(n, total, max(contexts)) for n, total in zip(lengths, contexts, strict=True)]
    table = torch.randperm(len(contexts) * (max(contexts) // block_size + 1))
    table = table.view(len(contexts), -1)
    call = _common(queries, kv_heads) | {
        "key_cache": fill_cache(keys, table, block_size),
        "value_cache": fill_cache(values, table, block_size),
        "block_table": table.int().npu(),
        "context_lens": ints(contexts),
    }
    if name != DECODE:
        call["seq_len"] = ints(lengths, "cpu")
        fixed = name == SPLITFUSE_V2
        call["mask"] = causal(2048, 2048, hidden=-1e4).npu() if fixed else tiled(torch.cat(rows))
    masks = [mask[:, :context] for mask, context in zip(rows, contexts, strict=True)]
    return call, torch.cat(list(map(plain_attention, queries, keys, values, masks)))


def flash_call(name, lengths=(20, 1, 35), *, mask_for=causal, head_size=32):
    queries = [halves(length, 4, head_size) for length in lengths]
    keys, values = ([halves(length, 2, head_size) for length in lengths] for _ in range(2))
    side = 2048 if name == FLASH_V3 else 48
    call = _common(queries, 2) | {
        "key": torch.cat(keys).npu(),
        "value": torch.cat(values).npu(),
        "mask": tiled(mask_for(side, side, side)),
        "seq_len": ints(lengths, "cpu"),
    }
    masks = [mask_for(length, length, length) for length in lengths]
    return call, torch.cat(list(map(plain_attention, queries, keys, values, masks)))


def write_call():
    return {
        "key": halves(3, 2, 32).npu(),
        "value": halves(3, 2, 32).npu(),
        "key_cache": nz(torch.zeros(3, 4, 16, 16).half()),
        "value_cache": nz(torch.zeros(3, 4, 16, 16).half()),
        "slot_indices": ints([47, -1, 18]),
    }


def attention_call(name, **options):
    return (flash_call if name in (FLASH, FLASH_V3) else paged_call)(name, **options)


def _common(queries, kv_heads):
    query = torch.cat(queries).npu()
    return {
        "query": query,
        "out": torch.empty_like(query),
        "num_heads": query.shape[1],
        "num_kv_heads": kv_heads,
        "scale_value": SCALE,
    }
