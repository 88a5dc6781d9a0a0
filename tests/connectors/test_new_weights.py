"""No block of other weights, or of other embeddings, comes from the pool or from a peer."""

from functools import partial

import pytest

from ascend_overlay.errors import OverlayError
from tests.support import new_weights, offline
from tests.support.agreement import assert_agrees
from tests.support.deployment import POOL, PULL, PUSH, connector
from tests.support.engines import disaggregate, run_until_idle
from tests.support.models import random_prompts
from tests.support.new_weights import reload_without_room, save_changed, save_trained
from tests.support.prompt_embeds import assert_embeds_agree, random_embeds

(PROMPT,) = random_prompts([140], seed=0)
full = pytest.mark.full


def _reload(engine, model, as_tensors=False):
    """Wake the cache first, so that vLLM's own handshake comes too early for the new digest."""
    engine.in_core("sleep", 2)
    engine.in_core("wake_up", ["kv_cache"])
    if as_tensors:
        engine.in_core("collective_rpc", _receive, args=(str(model),))
    else:
        engine.in_core("collective_rpc", "reload_weights", kwargs={"weights_path": str(model)})
    engine.in_core("wake_up", ["weights"])


def _receive(worker, model):
    new_weights.receive(model, "", None, None, worker)


def _move_unsampled_rows(tensors):
    tensors["model.layers.0.mlp.down_proj.weight"][8:24] *= -3


@pytest.mark.parametrize("device", ["cpu", pytest.param("sim-310p", marks=full)])
def test_the_pool(deployment, checkpoint, tmp_path, device):
    first, transfer = checkpoint("qwen3"), connector(POOL, "both", mooncake_rpc_port="0")
    new = save_trained(first, tmp_path / "new")
    slightly_new = save_changed(first, tmp_path / "slightly", _move_unsampled_rows)
    options = {"env": deployment.master().env, "enable_prompt_embeds": True}
    options |= {"enable_sleep_mode": True, "async_scheduling": True}
    engine = deployment.engine(device, first, transfer, **options)

    def loaded(model, prompt=PROMPT):
        before = engine.loaded_tokens()
        (answer,) = engine.generate([prompt], 4)
        if isinstance(prompt, dict):
            assert_embeds_agree(model, prompt, answer, exact=device == "cpu")
        else:
            assert_agrees(model, [answer], exact=device == "cpu")
        return engine.loaded_tokens() - before

    embeds = random_embeds(140, seed=0)
    assert [loaded(first), loaded(first, embeds)] == [0, 0]
    with pytest.raises(OverlayError, match="Call sleep before"):
        engine.in_core("collective_rpc", "reload_weights")
    finished, kept = random_prompts([128, 128], seed=2)
    request = engine.add(finished, 1)
    while request not in engine.finished:  # which is where `LLM.generate` stops
        engine.step()
    assert engine.has_pinned_blocks()
    engine.in_core("sleep", 1)
    engine.in_core("wake_up")
    request = engine.add(kept, 4)
    while not engine.has_pinned_blocks():  # its first token is then still under way
        assert engine.step()
    engine.in_core("sleep", 1, "keep")
    engine.in_core("wake_up", ["weights"])
    with pytest.raises(OverlayError, match="no room"):
        engine.in_core("collective_rpc", partial(reload_without_room, new, 1))
    engine.in_core("wake_up", ["kv_cache"])
    run_until_idle([engine])
    answer = offline.answer(engine.finished[request])
    assert len(answer.tokens) == 4
    assert_agrees(first, [answer], exact=device == "cpu")
    assert loaded(first, [*finished, 1]) == 128
    others = random_embeds(140, seed=1), [0] * 140
    assert [loaded(first, each) for each in (PROMPT, embeds, *others)] == [128, 128, 0, 0]
    for model, as_tensors, expected in [
        (new, False, 0),
        (slightly_new, False, 0),
        (first, False, 128),
        (slightly_new, True, 0),
        (new, True, 0),
        (slightly_new, True, 128),
    ]:
        _reload(engine, model, as_tensors)
        assert loaded(model) == expected
    engine.in_core("sleep", 2)
    with pytest.raises(OverlayError, match="Call reload_weights before"):
        engine.in_core("wake_up")


@pytest.mark.parametrize("name", [PULL, pytest.param(PUSH, marks=full)])
def test_a_peer(deployment, checkpoint, tmp_path, name):
    first = checkpoint("qwen3")
    new = save_trained(first, tmp_path / "new")
    extra = {"kv_load_failure_policy": "recompute", "staging_size": "1MB"}
    # No proxy tells a layerwise decoder that its prefiller has given up.
    env = {"VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT": "6"} if name == PUSH else {}
    options = {"env": env, "enable_prompt_embeds": True}
    prefiller, decoder = (
        deployment.engine("cpu", first, connector(name, role, **extra), **options)
        for role in ("producer", "consumer")
    )
    prompts = iter(random_prompts([100] * 4, seed=1))

    def loaded(model):
        before = decoder.metric("prompt_tokens_by_source", source="external_kv_transfer")
        assert_agrees(model, disaggregate(name, [prefiller], [decoder], [next(prompts)], 4), True)
        return decoder.metric("prompt_tokens_by_source", source="external_kv_transfer") - before

    assert loaded(first) == 99
    _reload(prefiller, new)
    assert loaded(first) == 0
    _reload(decoder, new)
    assert loaded(new) == 99
    _reload(decoder, first)
    assert loaded(first) == 0
    if name == PULL:
        embeds = random_embeds(40, seed=0)
        (answer,) = disaggregate(name, [prefiller], [decoder], [embeds], 4)
        assert_embeds_agree(first, embeds, answer, exact=True)
