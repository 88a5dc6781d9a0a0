"""The card's processed logits, tokens, logprobs and failures are those of vLLM's sampler."""

import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.worker.cpu.logits_processors import LogitsProcessor
from vllm.v1.worker.cpu.logprob import compute_topk_scores

from ascend_overlay.runner.sample import parameters
from ascend_overlay.runner.sample.device_sampler import GRAPH_BARS
from ascend_overlay.runner.sample.request_failures import LEAST_LOGIT, Failure
from tests.sampling.rig import HIDDEN_SIZE, Rig, bit_masks, params

VOCABULARY, SLOTS = 300, 10  # no multiple of a mask's word
LIKELY = [0, 1, 2, 31, 32, 299]  # so few that bad words and markers do come up
GRAMMAR = StructuredOutputsParams(regex="a")  # the test makes the masks
# Those that start thinking, end it, and are forced to end it.
MARKERS = {"single": ([1], [2], [2]), "longer": ([1, 0], [31, 2], [32, 32, 31, 2])}


def random_options(rng):
    def some(most):
        return rng.sample([*LIKELY, 7, 150], rng.randint(1, most))

    def word():
        return rng.choices(LIKELY, k=rng.choice([1, 2, 2, 2, 3, 3, 3, 4]))

    choices = [
        {"temperature": rng.choice([0.01, 0.6, 1, 2]), "seed": rng.randrange(-(2**63), 2**63)},
        {"top_k": rng.choice([1, 3, 64, 65, 299, 1000])},
        {"top_p": rng.choice([0.1, 0.77])},
        {"min_p": rng.choice([0.05, 0.6, 1])},
        {"repetition_penalty": rng.choice([1e-9, 0.7, 1.05, 1.9, 1e9])},
        {"frequency_penalty": rng.uniform(-0.3, 2)},
        {"presence_penalty": rng.uniform(-2, 2)},
        {"logit_bias": {token: rng.choice([-100, -1.1, 0.3, 2.7]) for token in some(4)}},
        {"allowed_token_ids": some(5)},
        {"min_tokens": rng.randint(1, 6), "stop_token_ids": some(3)},
        {"bad_words": [word() for _ in range(rng.randint(1, 12))]},
        {"thinking_token_budget": rng.randint(0, 4)},
        {"structured_outputs": GRAMMAR},
        rng.choice([{"logprobs": rng.choice([0, 3, 20, 21, -1])}, {"logprob_token_ids": some(4)}]),
    ]
    return {key: x for each in choices if rng.random() < 0.4 for key, x in each.items()}


def random_grammar(rng):
    allowed = np.full(VOCABULARY, rng.random() < 0.5)
    allowed[LIKELY] = [rng.random() < 0.6 for _ in LIKELY]
    allowed[rng.choice(LIKELY)] = True
    return allowed


def check_row(rig, step, row, options, seen):
    """Check one row's processed logits, failure and token."""
    name, token = step.batch.req_ids[row], int(step.result.tokens[row])
    expected, temperature = step.processed[row], options.get("temperature", 0)
    failure = step.result.failures.get(name)
    assert (failure is Failure.NO_TOKEN_LEFT) == (row in rig.vllms.logits_processors[-1]._rows)
    if failure is Failure.NO_TOKEN_LEFT:
        seen["no token left"] += 1
        return
    found = rig.card.stages.logits[row].cpu()
    found = found.masked_fill(found < LEAST_LOGIT, -torch.inf) / (temperature or 1)
    is_forced = expected == torch.tensor(1e9) / (temperature or 1)
    if "thinking_token_budget" in options and options.get("repetition_penalty") == 1e-9:
        return  # that penalty lifts other logits above vLLM's for a forced token
    if "thinking_token_budget" in options and is_forced.any():
        assert is_forced[token]
        assert (failure is Failure.FORCED_TOKEN_REFUSED) == (step.raw[row, token] == -torch.inf)
        seen["refused" if failure else "forced"] += 1
        return
    assert failure is None
    kept = expected > -torch.inf
    if temperature:  # min-p leaves the card's logits as they are
        torch.testing.assert_close(found[kept], expected[kept], rtol=1e-5, atol=1e-3)
        assert found[token] >= found[step.filtered[row] > -torch.inf].min()
    else:
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)
        assert token == expected.argmax()
    seen["random" if temperature else "greedy"] += 1


def check_logprobs(rig, step, row, options):
    state, count = rig.vllms.logprob_token_ids_state, options.get("logprobs", 0)
    named = options.get("logprob_token_ids", ())
    slot, raw = torch.from_numpy(step.batch.idx_mapping_np[row : row + 1]), step.raw[row : row + 1]
    expected = compute_topk_scores(
        *(raw, count % (VOCABULARY + 1), step.result.tokens[row], None),
        *(state.num_token_ids, state.token_ids, slot, len(named)),
        logits_mode=rig.vllms.logprobs_mode == "raw_logits",
    )
    width = expected.logprobs.shape[1]
    ids, scores, ranks = (each[row] for each in step.result.logprobs[:3])
    torch.testing.assert_close(scores[:width], expected.logprobs[0], rtol=0, atol=1e-4)
    assert ranks == expected.selected_token_ranks[0]
    # Equal logits may come in another order.
    assert torch.equal(raw[0, ids[:width]], raw[0, expected.logprob_token_ids[0]])
    assert ids[: 1 + len(named)].tolist() == [step.result.tokens[row], *named]


@pytest.mark.parametrize(
    ("markers", "graphs", "mode"), [("single", (), "raw_logits"), ("longer", (9,), "raw_logprobs")]
)
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.full) for n in (1, 2, 3))])
def test_random_mixtures_of_all_settings(card, markers, graphs, mode, seed):
    """Requests come and go, are preempted, wait out steps, and have unfinished prefills."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    rig = Rig(card, SLOTS, VOCABULARY, MARKERS[markers], graphs, logprobs_mode=mode)
    requests, prefilling, seen, names = {}, set(), Counter(), []
    for number in range(150):
        if not requests or rng.random() < 0.6:
            while len(requests) < SLOTS:
                prompt = rng.choices([*LIKELY, 150, VOCABULARY + 5], k=rng.randint(1, 6))
                prompt += MARKERS[markers][0] * (rng.random() < 0.4)
                name = f"{number}-{len(requests)}"
                requests[name] = random_options(rng), prompt
                rig.add(name, params(**requests[name][0]), prompt)
                prefilling.add(name)
            name = rng.choice(list(requests))
            rig.add(name, params(**requests[name][0]), requests[name][1], rig.outputs(name))
            prefilling.add(name)
            names = rng.sample(list(requests), rng.choice([1, 5, 9, SLOTS, SLOTS]))
        names = [name for name in names if name in requests] or list(requests)
        unfinished = {name for name in names if name in prefilling and rng.random() < 0.3}
        prefilling -= set(names) - unfinished
        logits = torch.randn(len(names), VOCABULARY, generator=generator) - 3
        logits[:, LIKELY] += 4
        allowed = {
            name: random_grammar(rng)
            for name in reversed(names)
            if "structured_outputs" in requests[name][0] and name not in unfinished
        }
        rig.vllms.logits_processors[-1]._rows = []
        step = rig.step(names, logits, allowed, unfinished)

        assert not step.result.non_finite
        assert not unfinished & step.result.failures.keys()
        for row, name in enumerate(names):
            if name in unfinished:
                continue
            options = requests[name][0]
            check_row(rig, step, row, options, seen)
            if name not in step.result.failures and {"logprobs", "logprob_token_ids"} & {*options}:
                check_logprobs(rig, step, row, options)
                seen["logprobs"] += 1
            if name in step.result.failures or len(rig.outputs(name)) > 14:
                rig.remove(name)
                del requests[name]
    assert len(seen) == 6, seen
    assert min(seen["greedy"], seen["random"], seen["logprobs"]) > 100, seen


def _favouring(*tokens, rows=1):
    logits = torch.zeros(rows, VOCABULARY)
    logits[:, list(tokens)] = torch.arange(len(tokens), 0, -1.0)
    return logits


def test_a_grammar_that_allows_only_stop_tokens_outranks_min_tokens(card):
    rig, options = Rig(card, 2, VOCABULARY), {"min_tokens": 5, "stop_token_ids": [2, 32]}
    for name in "done", "open":
        rig.add(name, params(structured_outputs=GRAMMAR, **options), [7])
    allowed = {"done": np.isin(range(VOCABULARY), [2]), "open": np.isin(range(VOCABULARY), [2, 9])}
    step = rig.step(["done", "open"], _favouring(2, rows=2), allowed)
    assert step.result.tokens.tolist() == [[2], [9]] == step.processed.argmax(1, True).tolist()
    assert not step.result.failures


def test_a_mask_may_be_wider_than_the_vocabulary(card):
    rig = Rig(card, 1, VOCABULARY)
    rig.add("guided", params(structured_outputs=GRAMMAR), [7])
    masks = bit_masks(np.arange(VOCABULARY + 100)[None] >= 299)
    result = rig.launch(rig.batch(["guided"]), _favouring(2), GrammarOutput(["guided"], masks))()
    assert result.tokens.tolist() == [[299]]


def test_more_bars_than_a_graph_takes_and_more_rows_than_one_piece(card):
    rows, words = 130, [[token] for token in range(20)]
    assert rows * len(words) > GRAPH_BARS
    rig = Rig(card, rows, VOCABULARY, graphs=(1,))
    names = [str(row) for row in range(rows)]
    for row, name in enumerate(names):
        rig.add(name, params(bad_words=words, logit_bias={100 + row: 0.5}, logprobs=1), [7])
    result = rig.step(names, _favouring(19, rows=rows)).result
    assert result.logprobs.logprob_token_ids.tolist() == [[100 + row, 19] for row in range(rows)]


@pytest.mark.parametrize("graphs", [(), (8,)])
def test_overflows_are_seen_whatever_bars_their_tokens(card, graphs):
    rig, names = Rig(card, 8, VOCABULARY, graphs=graphs), ["logit", "marked", "nan", "sound"]
    options = {"temperature": 1, "top_k": 1, "allowed_token_ids": [5, 6], "presence_penalty": 1}
    for name in names:
        rig.add(name, params(logprobs=2, **options), [7])
    logits, hidden_states = _favouring(6, rows=4), torch.zeros(4, HIDDEN_SIZE)
    logits[0, 9] = hidden_states[1] = torch.finfo(rig.dtype).max
    logits[2] = torch.nan if card.chip == "a2" else -torch.finfo(rig.dtype).max
    result = rig.launch(rig.batch(names), logits, hidden_states=hidden_states)()
    assert result.non_finite == set(names[:3])
    assert result.tokens[3] == 6


def test_a_report_can_be_read_after_the_next_step_was_launched(card):
    rig = Rig(card, 2, VOCABULARY, graphs=(2,))
    rig.add("first", params(logprob_token_ids=[3], bad_words=[[5]], allowed_token_ids=[5]), [7])
    first = rig.launch(rig.batch(["first"]), _favouring(5))
    rig.remove("first")
    rig.add("second", params(logprobs=2), [7])
    second = rig.launch(rig.batch(["second"]), _favouring(8, 4))
    assert second().logprobs.logprob_token_ids.tolist() == [[8, 8, 4]]
    assert first().failures == {"first": Failure.NO_TOKEN_LEFT}
    assert first().logprobs.logprob_token_ids[0, 1] == 3


def test_the_host_fails_a_forced_token_that_its_grammar_refuses(npu):
    check = Rig(npu, 1, VOCABULARY).vllms.logits_processors[-1]
    batch = SimpleNamespace(req_ids=["free", "allowed", "refused"])
    output = SimpleNamespace(sampled_token_ids=torch.full((3, 1), 31), num_sampled=[1, 1, 1])
    masks = bit_masks(np.stack([np.arange(VOCABULARY) != 31, np.arange(VOCABULARY) == 31]))
    check.note_failures(batch, output, GrammarOutput(["refused", "allowed"], masks))
    assert check.failures == {"refused": Failure.FORCED_TOKEN_REFUSED}


class _NewProcessor(LogitsProcessor):
    def add_request(self, req_idx, sampling_params):
        return bool(sampling_params.extra_args)

    def apply(self, logits, ctx):
        return logits


class _NewParams(SamplingParams, kw_only=True):
    penalty_window: int = 0


def test_what_a_later_vllm_adds_goes_to_the_host(npu):
    rig = Rig(npu, 4, VOCABULARY)
    rig.ours.host.logits_processors.insert(0, _NewProcessor(None, None))
    requests = {
        "known": SamplingParams.for_sampler_warmup(),
        "processor": params(extra_args={"new": 1}),
        "unused field": _NewParams(repetition_penalty=2),
        "field": _NewParams(repetition_penalty=2, penalty_window=4),
    }
    for name, given in requests.items():
        rig.add(name, given, [7])
    assert rig.ours.prepare(rig.batch(requests)).host_rows.tolist() == [1, 3]


def test_the_card_knows_every_field_of_this_release():
    assert not parameters._new_fields(SamplingParams)
