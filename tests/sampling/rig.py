"""The card's sampler beside vLLM's, with no model and no engine."""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from vllm import SamplingParams
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.worker.cpu.sampler import CPUSampler
from vllm.v1.worker.cpu.states import CPURequestState
from vllm.v1.worker.cpu.structured_outputs import CPUStructuredOutputsWorker

from ascend_overlay.devices.shapes import RowShape
from ascend_overlay.devices.verification.confirm import KernelResolver
from ascend_overlay.runner.sample import start_up
from ascend_overlay.runner.sample.device_sampler import DeviceSampler
from ascend_overlay.runner.sample.request_failures import BarredTokensCheck
from ascend_overlay.runner.sample.sampler import SplitSampler, sampler_shape

CPU = torch.device("cpu")
HIDDEN_SIZE, MAX_LEN = 32, 64


class Step(NamedTuple):
    result: object  # the card's SamplingResult
    raw: torch.Tensor  # vLLM's logits after the grammar
    processed: torch.Tensor  # after all else but top-k and top-p
    filtered: torch.Tensor  # and after those
    batch: SimpleNamespace


def params(**options):
    """`bad_words` are lists of token ids here, as the front end would have made them."""
    options = {"temperature": 0, "max_tokens": MAX_LEN} | options
    return SamplingParams(_bad_words_token_ids=options.pop("bad_words", None), **options)


def bit_masks(allowed):
    """Pack a matrix of booleans as vLLM's backends do."""
    padded = np.pad(allowed, ((0, 0), (0, -allowed.shape[1] % 32)), constant_values=True)
    return np.packbits(padded, axis=1, bitorder="little").view(np.int32)


def _host_sampler(slots, vocab_size, markers, **options):
    reasoning = markers and SimpleNamespace(
        reasoning_start_token_ids=markers[0],
        natural_reasoning_end_token_ids=markers[1],
        reasoning_end_token_ids=markers[2],
    )
    states = CPURequestState(slots, MAX_LEN, MAX_LEN, vocab_size, CPU)
    config = SimpleNamespace(reasoning_config=reasoning)
    host = CPUSampler(config, slots, vocab_size, CPU, states, **options)
    host.logits_processors.append(BarredTokensCheck())
    return host


class Rig:
    """vLLM's sampler knows every token. Ours never finds a request's newest one on the host."""

    def __init__(self, device, slots, vocab_size, markers=None, graphs=(), **options):
        self.device, self.dtype = device, device.auto_dtypes[0]
        self.vllms, ours = (_host_sampler(slots, vocab_size, markers, **options) for _ in range(2))
        self.resolver = KernelResolver(device)
        shape = sampler_shape(ours, self.dtype)
        self.card = DeviceSampler(self.resolver, shape, RowShape(self.dtype, HIDDEN_SIZE))
        start_up.capture(self.card, graphs)
        assert bool(self.card.graphs) == bool(graphs)
        self.ours = SplitSampler(ours, self.card)
        self._states = self.vllms.req_states, ours.req_states

    def add(self, name, given, prompt, outputs=()):
        """Add a request, or bring one back with its outputs, as after a preemption."""
        for sampler, states in zip((self.vllms, self.ours), self._states, strict=True):
            states.remove_request(name)
            states.add_request(name, len(prompt), [*prompt, *outputs], 0, MAX_LEN)
            sampler.add_request(states.req_id_to_index[name], given)

    def remove(self, name):
        for states in self._states:
            states.remove_request(name)

    def outputs(self, name):
        states = self.vllms.req_states
        slot = states.req_id_to_index[name]
        return states.all_token_ids[slot, states.prompt_len[slot] : states.total_len[slot]].tolist()

    def batch(self, names, unfinished=()):
        states = self.vllms.req_states
        slots = np.array([states.req_id_to_index[name] for name in names])
        short = torch.tensor([name in unfinished for name in names], dtype=torch.int32)
        return SimpleNamespace(
            req_ids=list(names),
            idx_mapping_np=slots,
            seq_lens=states.total_len[slots] - short,
            prefill_len_np=states.prefill_len_np[slots],
            cu_num_logits=torch.arange(len(names) + 1),
            expanded_local_pos=torch.zeros(len(names), dtype=torch.int32),
        )

    def launch(self, batch, logits, grammars=None, hidden_states=None):
        """Return a function that waits for the card's result."""
        if hidden_states is None:
            hidden_states = torch.zeros(len(logits), HIDDEN_SIZE)
        inputs = (self.device.to_device(x.to(self.dtype)) for x in (logits, hidden_states))
        launched = self.ours.launch(self.ours.prepare(batch), *inputs, grammars)
        report = self.device.download(launched.report)
        return lambda: launched.read(report())

    def step(self, names, logits, allowed=None, unfinished=()):
        """Sample, and append the card's tokens. `allowed` has a row of booleans by request."""
        batch, raw = self.batch(names, unfinished), logits.to(self.dtype).float()
        grammars = None
        if allowed:
            grammars = GrammarOutput(list(allowed), bit_masks(np.stack(list(allowed.values()))))
            worker = CPUStructuredOutputsWorker(len(names), raw.shape[1], CPU, mask_stride=1)
            worker.apply_grammar_bitmask(raw, batch, list(allowed), grammars.grammar_bitmask)
        result = self.launch(batch, logits, grammars)()
        processed = [self.processed(batch, raw, skip) for skip in (True, False)]
        for name, slot, token in zip(names, batch.idx_mapping_np, result.tokens, strict=True):
            if name not in unfinished:
                self._append(slot, int(token))
        return Step(result, raw, *processed, batch)

    def processed(self, batch, raw, skip_top_k_top_p=False):
        slots, zeros = torch.from_numpy(batch.idx_mapping_np), torch.zeros_like(batch.seq_lens)
        positions, lengths = batch.seq_lens.long() - 1, batch.seq_lens.numpy()
        return self.vllms.apply_sampling_params(
            raw, slots, slots, slots.numpy(), positions, zeros, zeros, lengths, skip_top_k_top_p
        )

    def _append(self, slot, token):
        whole, lagging = self._states
        length = int(whole.total_len[slot])
        whole.all_token_ids[slot, length] = token
        lagging.all_token_ids[slot, :length] = whole.all_token_ids[slot, :length]
        lagging.all_token_ids[slot, length] = -1 - slot
        whole.total_len[slot] = lagging.total_len[slot] = length + 1
