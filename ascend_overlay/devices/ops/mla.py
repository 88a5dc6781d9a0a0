"""Trials of MLA over its compressed cache, and of its indexer."""

import torch
from torch import Tensor
from torch.nn import functional

from ascend_overlay.devices.kernels import MLAInputs, MLAKernel, SelectKernel
from ascend_overlay.devices.ops.samples import Outcome, Samples, attend, visible


class LatentTrials(Samples):
    def latent_decode(self, kernel: MLAKernel) -> Outcome:
        block = self._shape.block_size
        return self.latent_attention(kernel, [1, 1, 1], [1, block + 1, 2 * block + 5])

    def latent_prefill(self, kernel: MLAKernel) -> Outcome:
        return self.latent_attention(kernel, [3, 20], [3, self._shape.block_size + 29])

    def sparse_attention(self, kernel: MLAKernel) -> Outcome:
        assert self._shape.indexer
        top_k = self._shape.indexer.top_k
        return self.latent_attention(kernel, [1, 3, 9], [7, 3, 2 * top_k + 9], top_k)

    def int8_latent_attention(self, kernel: MLAKernel) -> Outcome:
        return self.latent_attention(kernel, [1, 9], [5, self._shape.block_size + 30], int8=True)

    def select_tokens(self, kernel: SelectKernel) -> Outcome:
        assert self._shape.indexer
        return self.selection(kernel, [1, 3, 9], [7, 3, 2 * self._shape.indexer.top_k + 9])

    def latent_attention(
        self,
        kernel: MLAKernel,
        query_lens: list[int],
        context_lens: list[int],
        top_k: int | None = None,
        int8: bool = False,
    ) -> Outcome:
        assert self._shape.latent
        sizes = list(self._shape.latent)
        batch, num_blocks, slots, new = self._scatter(query_lens, context_lens)
        query = self._random(len(new), self._shape.num_heads, sum(sizes))
        key, scale = self._random(len(slots), 1, sum(sizes)), 1.5 * sum(sizes) ** -0.5
        cache = [self._cached(num_blocks, slots, rows) for rows in key.split(sizes, -1)]
        steps = None
        if int8:
            cache[0], steps = self._cached_in_int8(num_blocks, slots, key[..., : sizes[0]])
        seen, selected = list(map(visible, query_lens, context_lens)), None
        if top_k:
            picks = [_best(self._random(*mask.shape), mask, top_k)[1] for mask in seen]
            seen = [_marked(pick, length) for pick, length in zip(picks, context_lens, strict=True)]
            selected = self._move(torch.cat(picks).int())
        latent, rope = map(self._put, query.split(sizes, -1))
        found = kernel(batch)(MLAInputs(latent, rope, cache, scale, selected, steps))
        requests = zip(query.split(query_lens), key.split(context_lens), seen, strict=True)
        expected = (attend(q * scale, k, k[..., : sizes[0]], mask) for q, k, mask in requests)
        return list(zip(found.split(query_lens), expected, strict=True))

    def selection(
        self, kernel: SelectKernel, query_lens: list[int], context_lens: list[int]
    ) -> Outcome:
        """Compares the scores of what was chosen, as a near tie may fall either way."""
        assert self._shape.indexer
        heads, size, top_k = self._shape.indexer
        batch, num_blocks, slots, new = self._scatter(query_lens, context_lens)
        query, weights = self._random(len(new), heads, size), self._random(len(new), heads)
        key = self._random(len(slots), 1, size)
        keys = self._cached(num_blocks, slots, key)
        found = kernel(batch)(self._put(query), self._put(weights), keys).cpu().long()
        by_request = (x.split(query_lens) for x in (query, weights, found))
        outcome = []
        for q, w, chosen, k in zip(*by_request, key.split(context_lens), strict=True):
            scores = torch.einsum("qh,qhk->qk", w, (q @ k[:, 0].T).relu())
            seen = visible(len(q), len(k))
            best, positions = _best(scores, seen, top_k)
            outcome.append((_best(scores, _marked(chosen, len(k)) & seen, top_k)[0], best))
            outcome.append((chosen >= 0, (positions >= 0).float()))
        return outcome


def _best(scores: Tensor, among: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The highest scores and their positions. Where there are too few, 0 and -1 follow."""
    wide = functional.pad(scores.masked_fill(~among, -torch.inf), (0, count), value=-torch.inf)
    best, positions = wide.topk(count)
    return best.nan_to_num(neginf=0), positions.masked_fill(best.isinf(), -1)


def _marked(positions: Tensor, length: int) -> Tensor:
    marks = torch.zeros(len(positions), length + 1, dtype=torch.bool)
    return marks.scatter(1, positions + 1, True)[:, 1:]
