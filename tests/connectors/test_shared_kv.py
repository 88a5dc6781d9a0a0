"""Layers that lack a cache of their own pass through each connector.

Gemma 4's last layers read earlier ones' K and V, which have two head sizes. Half of GLM-5.1's have
no indexer.
"""

import pytest

from tests.support.agreement import assert_agrees
from tests.support.deployment import POOL, PULL, PUSH, connector
from tests.support.engines import disaggregate
from tests.support.models import random_prompts

full = pytest.mark.full
TP = {"tensor_parallel_size": 2}


@pytest.mark.parametrize(
    ("device", "name", "prefiller_options"),
    [
        ("cpu", "gemma4", {}),
        pytest.param("sim-a2", "gemma4", {}, marks=full),
        pytest.param("sim-a2", "glm5-shared", {}, marks=full),
        pytest.param("sim-310p", "gpt-oss", {}, marks=full),
        # Both ranks hold the global layer's one KV head, and each half of the local layer's.
        pytest.param(
            "cpu", "gemma4-moe", TP | {"disable_hybrid_kv_cache_manager": True}, marks=full
        ),
    ],
)
def test_a_decoder_computes_no_prompt(deployment, checkpoint, device, name, prefiller_options):
    model = checkpoint(name)
    options = {key: value for key, value in prefiller_options.items() if key not in TP}
    prefiller = deployment.engine(device, model, connector(PULL, "producer"), **prefiller_options)
    decoder = deployment.engine(device, model, connector(PULL, "consumer"), **options)
    for seed, kind in enumerate((PULL, PUSH)):
        for engine in prefiller, decoder:
            engine.switch_connector(kind)
        before = decoder.loaded_tokens()
        answers = disaggregate(kind, [prefiller], [decoder], random_prompts([300, 18], seed), 3)
        assert decoder.loaded_tokens() - before == 299 + 17
        assert decoder.metric("ascend_kv_transfer_failures", direction="in") == 0
        assert_agrees(model, answers, exact=device == "cpu")


@pytest.mark.parametrize(
    ("device", "name", "layerwise"),
    [
        ("cpu", "gemma4", True),
        pytest.param("sim-a2", "gemma4", True, marks=full),
        pytest.param("sim-a2", "gemma4-moe", False, marks=full),
        pytest.param("cpu", "glm5-shared", True, marks=full),
    ],
)
def test_a_second_engine_hits_in_the_pool(deployment, checkpoint, device, name, layerwise):
    model, env = checkpoint(name), deployment.master().env
    transfer = connector(POOL, "both", use_layerwise=layerwise)
    first, second = (deployment.engine(device, model, transfer, env=env) for _ in range(2))
    prompts = random_prompts([259], seed=0)
    first.generate(prompts, 1)
    answers = second.generate(prompts, 3)
    assert second.loaded_tokens() == 256
    assert second.metric("ascend_kv_pool_failures") == 0
    assert_agrees(model, answers, exact=device == "cpu")
