"""DeepSeek-V4's compressed rows, windows and compressor states cross between servers."""

import pytest

from tests.connectors.asking import NEW_TOKENS, at_once
from tests.support import deepseek_v4_reference as reference
from tests.support.agreement import assert_matches
from tests.support.deepseek_v4_exports import FLOATS, TOOLS_W4A8
from tests.support.deployment import HYBRID, POOL, PULL, PUSH, connector
from tests.support.engines import disaggregate
from tests.support.models import random_prompts
from tests.support.pool_client import PoolClient
from tests.support.quantized_agreement import MEAN_LOGPROB_ERROR

full = pytest.mark.full
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
TP = {"tensor_parallel_size": 2}
# With four rows a block, hits end at multiples of 512 tokens.
SMALL = {"block_size": 4, "max_model_len": 1280, "max_num_batched_tokens": 300}
# Bytes in float32. A row of the ratio-4 layer has the indexer's beside it.
WINDOW_ROW, ROW_OF_4, ROW_OF_128 = 4 * 512, 4 * (512 + 128), 4 * 512
STATE_OF_4, STATE_OF_128 = 4 * ROW_OF_4, 2 * ROW_OF_128


def _assert_exact(model, answers):
    for answer in answers:
        assert_matches(answer, reference.logprobs_of(model, answer), exact=True)


def _reachable_bytes(tokens, windows):
    """Return the bytes of the blocks from which a request goes on after so many tokens."""

    def rows(per_block, last):
        return (-(-tokens // per_block) - max(tokens - last, 0) // per_block) * per_block

    compressed = rows(16, tokens) // 4 * ROW_OF_4 + rows(512, tokens) // 128 * ROW_OF_128
    states = rows(1, 7) * STATE_OF_4 + rows(2, 127) * STATE_OF_128
    return compressed + states + windows * rows(4, 127) * WINDOW_ROW


@pytest.mark.parametrize(
    ("drafts", "decode"),
    [
        pytest.param(MTP, {}, id="mtp"),
        pytest.param({}, TP, id="to-two-workers", marks=full),
    ],
)
def test_a_decoder_gets_what_it_can_reach(deployment, export, drafts, decode):
    model, options = export(FLOATS), SMALL | drafts
    prefiller = deployment.engine("cpu", model, connector(HYBRID, "producer"), **options)
    decoder = deployment.engine("cpu", model, connector(PULL, "consumer"), **options, **decode)
    moved = loaded = 0
    for seed, name in enumerate((PULL, PUSH)):
        if name == PUSH:
            prefiller.switch_connector(name)
            decoder.switch_connector(name)
        # The decoder's first token begins, continues and ends a group of each ratio.
        prompts = random_prompts([3, 129, 256, 634], seed)
        _assert_exact(model, disaggregate(name, [prefiller], [decoder], prompts, NEW_TOKENS))
        loaded += sum(len(prompt) - 1 for prompt in prompts)
        moved += sum(_reachable_bytes(len(x) - 1, 3 + bool(drafts)) for x in prompts)
        assert decoder.loaded_tokens() == loaded
        assert decoder.metric("ascend_kv_transfer_bytes", direction="in") == moved * (
            decode.get("tensor_parallel_size", 1)
        )


@pytest.mark.parametrize(
    ("saves", "loads", "options"),
    [
        pytest.param({}, {"use_layerwise": True}, MTP, id="whole-to-layerwise-mtp"),
        pytest.param({"use_layerwise": True}, {}, {}, id="layerwise-to-whole", marks=full),
        pytest.param({"use_layerwise": True}, {"load_async": True}, TP, id="async-tp", marks=full),
    ],
)
def test_a_second_server_loads_what_it_can_reach(deployment, export, saves, loads, options):
    model, env = export(FLOATS), deployment.master().env
    writing = {"enable_prefix_caching": False} | (MTP if options is MTP else {})  # on one worker
    first, second = (
        deployment.engine("cpu", model, connector(POOL, "both", **mode), env=env, **SMALL | own)
        for mode, own in ((saves, writing), (loads, options))
    )
    shared, ending = random_prompts([1100, 40], seed=0)
    first.generate([shared], 1)
    answers = second.generate([shared[:600] + ending], NEW_TOKENS)
    assert second.loaded_tokens() == 512
    workers, windows = options.get("tensor_parallel_size", 1), 3 + (options is MTP)
    expected = workers * _reachable_bytes(512, windows)
    assert second.metric("ascend_kv_pool_bytes", direction="in") == expected
    # It has the first 512 tokens itself now, and the pool has the next.
    answers += second.generate([shared[:1026]], NEW_TOKENS)
    assert second.loaded_tokens() == 2 * 512
    assert second.metric("ascend_kv_pool_bytes", direction="in") == 2 * expected
    _assert_exact(model, answers)


@full
@pytest.mark.parametrize("mode", ["use_layerwise", "load_async"])
def test_a_damaged_load_is_computed_again_and_leaves_nothing_to_hit(deployment, export, mode):
    model, master = export(FLOATS), deployment.master()
    owner = deployment.enter_context(PoolClient(master))
    env = master.env | {"MOONCAKE_GLOBAL_SEGMENT_SIZE": "0"}
    options = SMALL | MTP | {"async_scheduling": True, "env": env}
    writer, reader = (
        deployment.engine("cpu", model, connector(POOL, "both", **{mode: True}), **options)
        for _ in "12"
    )
    (prompt,) = random_prompts([530], seed=1)
    writer.generate([prompt], 1)
    owner.blank_all()
    answers = reader.generate([prompt, prompt[:520]], NEW_TOKENS)
    assert reader.metric("ascend_kv_pool_failures", direction="in")
    answers += reader.generate([prompt[:513]], NEW_TOKENS)
    assert answers[-1].cached_tokens == 512
    _assert_exact(model, answers)


@full
def test_a_w4a8_pair_with_data_parallelism_and_the_layerwise_pool(deployment, export):
    model, env = export(TOOLS_W4A8), deployment.master().env
    flags = "--quantization=ascend", "--block-size=16", "--max-model-len=2304"
    flags += "--max-num-batched-tokens=1024", "--no-disable-hybrid-kv-cache-manager"
    flags += ('--speculative-config={"method":"mtp","num_speculative_tokens":1}',)
    sizes = {side: {"dp_size": 2, "tp_size": 1} for side in ("prefill", "decode")}

    def serve(role, *own):
        children = [connector(HYBRID, role, **sizes), connector(POOL, role, use_layerwise=True)]
        transfer = connector("MultiConnector", role, connectors=children)
        own += "--data-parallel-size=2", "--api-server-count=1", "--enable-expert-parallel"
        return deployment.serve("sim-a2", model, transfer, *flags, *own, env=env)

    started = [serve("producer", "--enforce-eager") for _ in "12"] + [serve("consumer")]
    started.append(deployment.serve("sim-a2", model, None, *flags))
    first, second, decoder, alone = (server.ready() for server in started)
    shared, *endings = random_prompts([2060, 140, 140, 300], seed=1)
    prompts = [shared + endings[0], endings[2], shared + endings[1]]

    proxy = deployment.proxy(PULL, [first], [decoder])
    answers = at_once(lambda prompt: proxy.answer(prompt, NEW_TOKENS), prompts[:2])
    first.settle()
    assert decoder.loaded_tokens() == sum(len(prompt) - 1 for prompt in prompts[:2])
    answers.append(deployment.proxy(PULL, [second], [decoder]).answer(prompts[2], NEW_TOKENS))
    assert second.loaded_tokens() == 2048 > 0.9 * len(prompts[2])

    assert [x.tokens for x in answers] == [alone.answer(x, NEW_TOKENS).tokens for x in prompts]
    assert reference.mean_logprob_error(model, answers) < MEAN_LOGPROB_ERROR
    assert "Decode steps are replayed" in decoder.log()
    for server in first, second, decoder:
        server.settle()
        assert not server.metric("vllm:ascend_kv_transfer_failures_total")
        assert not server.metric("vllm:ascend_kv_pool_failures_total")
