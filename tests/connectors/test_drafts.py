"""A draft model's cache moves with the target's, and only between servers with the same draft.

Equal text says nothing of a draft's cache, so the tests read its keys and values.
"""

import msgspec
import pytest
import torch

from ascend_overlay.connectors.transport.messages import EngineDescription
from tests.support import drafts, engines, speculation
from tests.support.agreement import assert_agrees
from tests.support.deployment import POOL, PULL, PUSH, connector
from tests.support.engines import disaggregate
from tests.support.models import random_prompts

full = pytest.mark.full
TP = {"tensor_parallel_size": 2}


def _speculating(config, count):
    return {"speculative_config": config | {"num_speculative_tokens": count}}


def _in_workers(function, *args):
    return engines._engine.collective_rpc(function, args=args)


def _watch(worker):
    """Keep, for each prompt, the draft's cache of it when its first token has been sampled."""
    runner, worker.seen = worker.model_runner, {}
    drafter, layers = runner.drafter, runner.compilation_config.static_forward_context
    propose = drafter.propose

    def read(slot, length):
        attention = drafter.attention
        for group, table in zip(attention.groups, attention.blocks(slot).tables, strict=True):
            for name in group.layer_names:
                for blocks in (cache := layers[name].kv_cache):
                    rows = cache.block_kernel.read(blocks, table[0].tolist()).cpu()
                    yield rows.flatten(0, 1)[:length].float().flatten(1)

    def watched(step):
        proposed = propose(step)
        for row in step.is_sampled.nonzero()[0]:
            slot = step.batch.idx_mapping_np[row : row + 1]
            length = int(runner.req_states.prompt_len_np[slot[0]])
            worker.seen.setdefault(length, torch.cat(list(read(slot, length)), 1).tolist())
        return proposed

    drafter.propose = watched


def _take(worker):
    seen, worker.seen = worker.seen, {}
    return seen


def _draft_caches(engine):
    """Return what `_watch` has kept since the last call, by the prompt's length."""
    by_worker = engine._call(_in_workers, _take)
    return {n: torch.cat([torch.tensor(x[n]) for x in by_worker], 1) for n in by_worker[0]}


def _assert_as_if_computed(engine, prompts, exact):
    moved = _draft_caches(engine)
    before = engine.loaded_tokens()
    engine.generate(prompts, 1, salt=str(before))
    assert engine.loaded_tokens() == before
    for length, expected in _draft_caches(engine).items():
        # The last row may come from the sampled token, which rounding can change.
        errors = (moved[length] - expected)[: None if exact else -1].norm(dim=1)
        assert errors.max() < (1e-3 if exact else 0.15) * expected.norm(dim=1).mean(), length


@pytest.mark.parametrize(
    ("device", "method", "name", "options"),
    [
        pytest.param("cpu", "mtp", "qwen3.5", {}, marks=pytest.mark.serving),
        pytest.param("cpu", "mtp", "deepseek-v3.2", {}, marks=full),
        pytest.param("cpu", "dflash", "deepseek-v3", {}, marks=full),
        pytest.param("cpu", "draft_model", "llama-one-kv", TP, marks=full),
        pytest.param("sim-a2", "eagle3", "qwen3", {"enforce_eager": False}, marks=full),
    ],
)
def test_a_decoder_gets_the_drafts_cache(deployment, tmp_path, device, method, name, options):
    model, config = drafts.save_pair(method, name, tmp_path)
    prefiller = deployment.engine(
        device, model, connector(PULL, "producer"), **_speculating(config, 1)
    )
    decoder = deployment.engine(
        device, model, connector(PULL, "consumer"), **_speculating(config, 3), **options
    )
    decoder._call(_in_workers, _watch)
    for seed, kind in enumerate((PULL, PUSH)):
        for engine in prefiller, decoder:
            engine.switch_connector(kind)
        whole, partial = random_prompts([130, 18], seed)
        before = decoder.loaded_tokens()
        answers = disaggregate(kind, [prefiller], [decoder], [whole, partial], 6)
        assert decoder.loaded_tokens() - before == 129 + 17
        _assert_as_if_computed(decoder, [whole, partial], exact=device == "cpu")
        # The prefiller has all but one token of this, which vLLM pads with drafts.
        decoder._call(_reset_prefix_cache)
        answers += disaggregate(kind, [prefiller], [decoder], [whole], 6)
        _draft_caches(decoder)
        assert_agrees(model, answers, exact=device == "cpu")


def _reset_prefix_cache():
    assert engines._engine.reset_prefix_cache()


@pytest.mark.parametrize("drafting", ["consumer", pytest.param("producer", marks=full)])
def test_one_side_alone_may_draft(deployment, tmp_path, drafting):
    model, config = drafts.save_pair("eagle", "qwen3", tmp_path)
    prefiller, decoder = (
        deployment.engine(
            "cpu",
            model,
            connector(PULL, role),
            **_speculating(config, 3) if role == drafting else {},
        )
        for role in ("producer", "consumer")
    )
    if drafting == "consumer":
        decoder._call(_in_workers, _watch)
    for seed, kind in enumerate((PULL, PUSH)):
        for engine in prefiller, decoder:
            engine.switch_connector(kind)
        decoder._call(_fill_cache)
        before = decoder.loaded_tokens()
        answers = disaggregate(kind, [prefiller], [decoder], random_prompts([40], seed), 6)
        assert decoder.loaded_tokens() - before == 39
        assert_agrees(model, answers, exact=True)
        if drafting == "consumer":  # and nothing of another request's is left there
            assert not _draft_caches(decoder)[40][:39].any()


def _fill_cache():
    for cache in _in_workers(lambda worker: worker.model_runner.kv_caches)[0]:
        for blocks in cache:
            blocks.data.fill_(1)
    _reset_prefix_cache()


def test_a_server_without_a_draft_describes_itself_as_before():
    fields = msgspec.to_builtins(EngineDescription("", "", "", "", [], [], []))
    assert " ".join(fields) == "type connector protocol model dtype groups shards endpoints"


@pytest.mark.parametrize(
    ("device", "method", "name", "mode"),
    [
        ("cpu", "eagle", "qwen3", {"use_layerwise": True}),
        pytest.param("cpu", "mtp", "qwen3.5", {}, marks=full),
        pytest.param("cpu", "mtp", "qwen3.5", {"load_async": True}, marks=full),
        pytest.param("sim-a2", "mtp", "qwen3.5", {"use_layerwise": True}, marks=full),
    ],
)
def test_the_pool_keeps_a_drafts_cache_apart(deployment, tmp_path, device, method, name, mode):
    model, config = drafts.save_pair(method, name, tmp_path)
    transfer, env = connector(POOL, "both", **mode), deployment.master().env
    plain, first, second = (
        deployment.engine(device, model, transfer, env=env, **options)
        for options in ({}, _speculating(config, 1), _speculating(config, 3))
    )
    second._call(_in_workers, _watch)
    shared, of_plain, ending = random_prompts([256, 130, 5], seed=0)
    prompt = shared + ending

    def loaded(engine, prompt):
        before = engine.loaded_tokens()
        assert_agrees(model, engine.generate([prompt], 5), exact=device == "cpu")
        return engine.loaded_tokens() - before

    assert [loaded(engine, prompt) for engine in (first, second, plain)] == [0, 256, 256]
    _assert_as_if_computed(second, [prompt], exact=device == "cpu")
    # The draft's last block has read the token after it.
    second._call(_reset_prefix_cache)
    assert loaded(second, shared + ending[1:]) < 256
    # Blocks without the draft's are no hit for a server that drafts, which then adds its own.
    assert [loaded(engine, of_plain) for engine in (plain, first, second)] == [0, 0, 128]


@pytest.mark.parametrize("is_async", [True, pytest.param(False, marks=full)])
def test_the_pool_gets_the_states_that_accepted_drafts_reached(deployment, checkpoint, is_async):
    model, env = checkpoint("qwen3.5"), deployment.master().env
    transfer = connector(POOL, "both", save_decode_cache=True)
    options = {"env": env, "block_size": 16}
    drafting = {"speculative_config": speculation.NGRAM, "async_scheduling": is_async}
    saver, reader = (
        deployment.engine("cpu", model, transfer, **options | x) for x in (drafting, {})
    )
    prompts = random_prompts([20, 21, 22], seed=0)
    plain = reader.generate(prompts, 33, salt="apart")
    saver._call(_in_workers, speculation.inject, [(x.prompt, x.tokens) for x in plain])
    assert [x.tokens for x in saver.generate(prompts, 33)] == [x.tokens for x in plain]
    assert saver.metric("spec_decode_num_accepted_tokens") > 40

    answers = reader.generate([x.prompt + x.tokens for x in plain], 4)
    assert reader.loaded_tokens() == 3 * 48
    assert_agrees(model, answers, exact=True)
