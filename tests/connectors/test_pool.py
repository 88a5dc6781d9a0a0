"""A second server gives a cold server's tokens from the pool."""

import shutil

import pytest
import requests
import torch
from safetensors.torch import load_file, save_file

from tests.connectors.asking import NEW_TOKENS, at_once, cold, fresh, tokens
from tests.support.agreement import assert_agrees
from tests.support.deployment import POOL, PULL, PUSH, connector
from tests.support.models import random_prompts, tiny_model

MODES = {"whole": {}, "async": {"load_async": True}, "layerwise": {"use_layerwise": True}}
TP, PP = "--tensor-parallel-size=2", "--pipeline-parallel-size=2"
IN_CI = {("layerwise", "sim-310p", "qwen3.5", ""), ("layerwise", "sim-310p", "qwen3", "")}
CASES = [
    (mode, *rest)
    for mode in ("whole", "layerwise")
    for rest in (
        *((d, m, "") for d in ("cpu", "sim-310p") for m in ("qwen3", "ministral", "qwen3.5")),
        ("sim-310p", "qwen3", TP),
    )
]
CASES += [
    ("async", "sim-310p", "qwen3.5", ""),
    ("layerwise", "cpu", "granite", TP),
    ("layerwise", "cpu", "deepseek-v3.2", ""),
    ("layerwise", "cpu", "ministral", PP),
]


def _case(values):
    label = "-".join(value.strip("-").split("-parallel")[0] for value in values if value)
    marks = [pytest.mark.serving] * ("qwen3.5" in values) if values in IN_CI else [pytest.mark.full]
    return pytest.param(*values, id=label, marks=marks)


def _saved(server):
    server.settle()
    return server.metric("vllm:ascend_kv_pool_bytes_total", '"out"')


@pytest.mark.parametrize(("mode", "device", "model", "flag"), [_case(each) for each in CASES])
def test_a_second_server_hits(deployment, checkpoint, mode, device, model, flag):
    env = deployment.master().env
    flags = "--max-model-len=2048", "--max-num-batched-tokens=2048", *flag.split()
    transfer = connector(POOL, "both", mooncake_rpc_port="0", **MODES[mode])
    started = [deployment.serve(device, checkpoint(model), transfer, *flags, env=env) for _ in "12"]
    first, second = (server.ready() for server in started)
    whole, shared, ending, other_ending = random_prompts([385, 1024, 500, 400], seed=0)
    at_once(lambda prompt: tokens(first, prompt), [whole, shared + ending])
    written = _saved(first)

    answers = [second.answer(whole, NEW_TOKENS)]
    assert (second.loaded_tokens(), _saved(second)) == (384, 0)
    # That left one token to compute, so a replay is what had to wait for the load.
    assert model != "qwen3" or "Decode steps are replayed" in second.log()
    answers.append(second.answer(shared + other_ending, NEW_TOKENS))
    assert second.loaded_tokens() == 384 + 1024
    # It holds the first part itself, and the pool has the rest.
    answers.append(second.answer(shared + ending[:385], NEW_TOKENS))
    assert second.loaded_tokens() >= 384 + 1024 + (0 if model in ("qwen3.5", "granite") else 384)

    tokens(first, whole)
    assert _saved(first) == written > 0  # what the pool has is not written again
    assert second.metric("vllm:ascend_kv_pool_failures_total") == 0
    assert_agrees(checkpoint(model), answers, exact=device == "cpu")
    hits = second.loaded_tokens()
    assert [a.tokens for a in answers] == at_once(lambda a: cold(second, a.prompt), answers)
    assert second.loaded_tokens() == hits  # another salt


@pytest.mark.full
def test_a_copied_folder_hits_in_the_other_mode_and_replaced_weights_miss(
    deployment, checkpoint, tmp_path
):
    env, (prompt,) = deployment.master().env, fresh(300)
    original = deployment.serve("cpu", checkpoint("qwen3"), connector(POOL, "producer"), env=env)
    folder = shutil.copytree(checkpoint("qwen3"), tmp_path / "copy")
    layerwise = connector("MooncakeConnectorStoreV1", "both", use_layerwise=True)
    copy = deployment.serve("cpu", folder, layerwise, env=env | {"PYTHONHASHSEED": "7"})
    expected = tokens(original.ready(), prompt)
    original.settle()
    assert (tokens(copy.ready(), prompt), copy.loaded_tokens()) == (expected, 288)

    copy.kill()
    weights = load_file(folder / "model.safetensors")
    weights["model.layers.0.self_attn.k_proj.weight"] *= -1
    save_file(weights, folder / "model.safetensors")
    assert tokens(copy.start().ready(), prompt) != expected
    assert copy.loaded_tokens() == 0


@pytest.mark.full
def test_a_command_line_written_for_vllm_ascend(deployment, export, tmp_path):
    master = deployment.master()
    (tmp_path / "mooncake.json").write_text(
        f'{{"metadata_server": "P2PHANDSHAKE", "protocol": "ascend", "device_name": "", '
        f'"master_server_address": "127.0.0.1:{master.port}", "global_segment_size": "64MB", '
        '"local_buffer_size": "1GB"}'
    )
    flags = (
        *("--quantization", "ascend", "--enable-expert-parallel", "--async-scheduling"),
        *("--enforce-eager", "--tensor-parallel-size", "2"),
        *("--additional-config", '{"ascend_scheduler_config":{"enabled":true}}'),
    )

    def serve(role):
        sizes = {side: {"dp_size": 1, "tp_size": 2} for side in ("prefill", "decode")}
        pull = connector(PULL, role, use_ascend_direct=True, **sizes)
        pool = connector(POOL, role, backend="mooncake", mooncake_rpc_port="0")
        transfer = connector("MultiConnector", role, use_layerwise=False, connectors=[pull, pool])
        env = {"MOONCAKE_CONFIG_PATH": str(tmp_path / "mooncake.json"), "VLLM_SERVER_DEV_MODE": "1"}
        return deployment.serve("sim-a2", export("deepseek-v3.2"), transfer, *flags, env=env)

    prefiller, decoder = [server.ready() for server in [serve("producer"), serve("consumer")]]
    proxy, (prompt,) = deployment.proxy(PULL, [prefiller], [decoder]), fresh(300)
    assert tokens(proxy, prompt) == cold(decoder, prompt)
    assert decoder.loaded_tokens() == 299
    assert _saved(prefiller) > 0
    assert requests.post(f"{prefiller.url}/reset_prefix_cache").ok
    assert requests.post(f"{decoder.url}/reset_prefix_cache").ok
    assert tokens(proxy, prompt) == cold(decoder, prompt)
    assert (prefiller.loaded_tokens(), decoder.loaded_tokens()) == (256, 2 * 299)
    ignored = "ascend_scheduler_config", "use_ascend_direct"
    for setting in *ignored, "mooncake_rpc_port", "local_buffer_size":
        assert prefiller.log().count(f"{setting} is ignored") == 1, setting


@pytest.mark.full
def test_decoded_blocks_closer_checkpoints_and_hits_within_a_block(deployment, checkpoint):
    env, model = deployment.master().env, checkpoint("granite")
    settings = {"save_decode_cache": True, "state_checkpoint_tokens": 128, "use_layerwise": True}
    transfer, flag = connector(POOL, "both", **settings), "--prefix-match-unit=16"
    started = [deployment.serve("cpu", model, transfer, flag, env=env) for _ in "12"]
    first, second = (server.ready() for server in started)
    prompt, ending = fresh(370, 60)
    conversation = prompt + tokens(first, prompt, 20)
    first.settle()
    for asked, loaded in (prompt[:130] + ending, 128), (conversation, 384):
        for _ in range(2):  # the second time from its own cache
            assert tokens(second, asked) == cold(first, asked)
        assert second.loaded_tokens() == loaded


@pytest.mark.parametrize(
    ("device", "model", "mode"),
    [
        ("cpu", "granite", "layerwise"),
        pytest.param("sim-310p", "qwen3.5", "whole", marks=pytest.mark.full),
        pytest.param("sim-a2", "qwen3", "layerwise", marks=pytest.mark.full),
    ],
)
def test_decoded_blocks_are_saved_once_their_tokens_have_arrived(
    deployment, checkpoint, device, model, mode
):
    transfer = connector(POOL, "both", save_decode_cache=True, **MODES[mode])
    options = {"env": deployment.master().env, "async_scheduling": True}
    options["block_size"] = 64 if model == "qwen3.5" else 128
    first, second = (
        deployment.engine(device, checkpoint(model), transfer, **options) for _ in "12"
    )
    # Token 128 is computed in the middle of one answer, and in the last step of the other.
    answers = first.generate(random_prompts([125, 120], seed=0), 9)
    follow_ups = second.generate([answer.prompt + answer.tokens + [20] for answer in answers], 3)
    assert second.loaded_tokens() == 2 * 128
    assert_agrees(checkpoint(model), follow_ups, exact=device == "cpu")


@pytest.mark.full
@pytest.mark.parametrize("mode", ["whole", "layerwise"])
def test_an_overflow_reaches_neither_the_pool_nor_the_decoder(deployment, tmp_path, mode):
    tiny, poison = tiny_model("qwen3"), 7
    with torch.no_grad():
        tiny.model.embed_tokens.weight[poison, 0], tiny.lm_head.weight[poison] = 1e6, 0
    tiny.save_pretrained(tmp_path)
    env, name = deployment.master().env, PUSH if mode == "layerwise" else PULL
    both = [connector(name, "producer"), connector(POOL, "producer", **MODES[mode])]
    transfers = (
        connector("MultiConnector", "producer", connectors=both),
        connector(name, "consumer"),
    )
    flag = "--num-gpu-blocks-override=9"
    started = [deployment.serve("sim-310p", tmp_path, each, flag, env=env) for each in transfers]
    prefiller, decoder = (server.ready() for server in started)
    proxy, (prompt,) = deployment.proxy(name, [prefiller], [decoder]), fresh(200)
    assert "overflow" in proxy.post("completions", prompt=[*prompt, poison, 20]).text
    prefiller.settle()
    for asked in prompt, *fresh(*[130] * 5):
        assert tokens(proxy, asked) == cold(decoder, asked)
    assert prefiller.loaded_tokens() == 0
