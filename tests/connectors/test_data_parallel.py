"""The connectors between servers whose engines exchange tokens for their experts."""

import pytest
import requests

from tests.connectors.asking import NEW_TOKENS, at_once, fresh
from tests.support.agreement import assert_agrees
from tests.support.deployment import POOL, PULL, PUSH, connector
from tests.support.quantized_agreement import MEAN_LOGPROB_ERROR, end_to_end_error

ENGINES = "--api-server-count=1", "--enable-expert-parallel", "--async-scheduling"


def _with_pool(name, role, sizes, **pool):
    """Return a MultiConnector as vllm-ascend's guides write it."""
    children = [
        connector(name, role, **sizes),
        connector(POOL, role, backend="mooncake", lookup_rpc_port="0", **pool),
    ]
    return connector("MultiConnector", role, connectors=children)


def _bytes(server, kind, direction):
    """Return what each engine has moved."""
    return server.metrics(f"vllm:ascend_kv_{kind}_bytes_total", f'"{direction}"')


def _ask_twice(proxy, prefiller, decoder, prompts):
    """Ask all at once. Then empty the caches and ask for the last alone, which the pool has."""
    answers = at_once(lambda prompt: proxy.answer(prompt, NEW_TOKENS), prompts)
    for server in prefiller, decoder:
        server.settle()
        assert requests.post(f"{server.url}/reset_prefix_cache").ok
    assert decoder.loaded_tokens() == sum(len(prompt) - 1 for prompt in prompts)
    assert min(_bytes(prefiller, "transfer", "out") + _bytes(decoder, "transfer", "in")) > 0
    assert min(_bytes(prefiller, "pool", "out")) > 0
    answers.append(proxy.answer(prompts[-1], NEW_TOKENS))
    for server in prefiller, decoder:
        server.settle()
        assert not server.metric("vllm:ascend_kv_transfer_failures_total")
        assert not server.metric("vllm:ascend_kv_pool_failures_total")
    return answers


def test_a_w8a8_deepseek_pair_with_the_pool(deployment, export):
    env, model = deployment.master().env | {"VLLM_SERVER_DEV_MODE": "1"}, export("deepseek-v3.2")
    sizes = {side: {"dp_size": 2, "tp_size": 1} for side in ("prefill", "decode")}
    flags = "--data-parallel-size=2", "--quantization=ascend", *ENGINES
    started = [
        deployment.serve("sim-a2", model, _with_pool(PULL, role, sizes), *flags, *own, env=env)
        for role, own in (("producer", ["--enforce-eager"]), ("consumer", []))
    ]
    prefiller, decoder = (server.ready() for server in started)
    proxy = deployment.proxy(PULL, [prefiller], [decoder])
    answers = _ask_twice(proxy, prefiller, decoder, fresh(130, 140, 150, 260))
    assert prefiller.loaded_tokens() == 256
    assert len(_bytes(prefiller, "transfer", "out")) == len(_bytes(decoder, "transfer", "in")) == 2
    assert end_to_end_error(model, answers, int8_cache=True) < MEAN_LOGPROB_ERROR
    assert "_size 2 is ignored" not in prefiller.log() + decoder.log()


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "model", "prefill", "decode", "pool"),
    [
        pytest.param(PULL, "qwen3-moe", (2, 2), (3, 1), {"load_async": True}, id="pull"),
        pytest.param(PUSH, "qwen3.5-moe", (1, 2), (2, 1), {}, id="layerwise-from-one"),
        pytest.param(PUSH, "qwen3-moe", (2, 1), (2, 2), {"use_layerwise": True}, id="layerwise"),
    ],
)
def test_other_sizes_on_each_side(deployment, checkpoint, name, model, prefill, decode, pool):
    env, model = deployment.master().env | {"VLLM_SERVER_DEV_MODE": "1"}, checkpoint(model)
    sides = {"prefill": prefill, "decode": decode}
    sizes = {side: {"dp_size": dp, "tp_size": tp} for side, (dp, tp) in sides.items()}
    started = [
        deployment.serve(
            *("cpu", model, _with_pool(name, role, sizes, **pool)),
            *(f"-dp={dp}", f"-tp={tp}", "--enforce-eager", *ENGINES),
            env=env,
        )
        for role, (dp, tp) in (("producer", prefill), ("consumer", decode))
    ]
    prefiller, decoder = (server.ready() for server in started)
    proxy = deployment.proxy(name, [prefiller], [decoder])
    answers = _ask_twice(proxy, prefiller, decoder, fresh(130, 140, 150, 160, 170, 300))
    assert prefiller.loaded_tokens() >= 256
    assert_agrees(model, answers, exact=True)

    # vLLM spreads the samples of one prompt over the decoder's engines.
    samples = proxy.choices(
        "completions",
        prompt=answers[0].prompt,
        n=3,
        temperature=1,
        top_k=1,
        return_token_ids=True,
        max_tokens=NEW_TOKENS,
        ignore_eos=True,
        cache_salt="samples",
    )
    assert [sample["token_ids"] for sample in samples] == [answers[0].tokens] * 3
    for server in prefiller, decoder:
        server.settle()
        assert not server.metric("vllm:ascend_kv_transfer_failures_total")
