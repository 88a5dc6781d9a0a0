"""A prefiller and a decoder give one server's tokens, and the decoder computes no prompt."""

import base64
import io
import shutil

import pytest

from tests.connectors.asking import NEW_TOKENS, at_once, cold
from tests.support import vision
from tests.support.agreement import assert_agrees
from tests.support.deployment import POOL, PULL, PUSH, connector
from tests.support.engines import disaggregate
from tests.support.models import random_prompts

TP, PP, DP = (f"--{kind}-parallel-size=2" for kind in ("tensor", "pipeline", "data"))
NO_PREFIX_CACHING = "--no-enable-prefix-caching"
OPTIONS = {
    "": {},
    TP: {"tensor_parallel_size": 2},
    PP: {"pipeline_parallel_size": 2},
    NO_PREFIX_CACHING: {"enable_prefix_caching": False},
}
MODELS = {
    "cpu": ("qwen3", "ministral", "qwen3.5", "deepseek-v3.2"),
    "sim-310p": ("qwen3", "ministral", "qwen3.5", "deepseek-v3"),
}
BOTH = PULL, PUSH
# The device, the model, the prefiller's flag and the decoder's, and the connectors.
LAYOUTS = [
    *((device, model, "", "", BOTH) for device, models in MODELS.items() for model in models),
    ("sim-310p", "ministral", TP, "", BOTH),
    ("sim-310p", "qwen3.5", "", TP, BOTH),
    ("cpu", "granite", TP, "", BOTH),
    ("cpu", "qwen3-one-kv", "", TP, BOTH),
    ("cpu", "qwen3-next", PP, NO_PREFIX_CACHING, (PULL,)),
    ("cpu", "ministral", "", PP, (PULL,)),
    ("cpu", "deepseek-v3", PP, TP, (PUSH,)),
    ("cpu", "qwen3", DP, DP, BOTH),
]
CASES = [(name, *layout) for *layout, names in LAYOUTS for name in names]


def _label(values):
    return "-".join(value.strip("-").split("-parallel")[0] or "1" for value in values)


def _layout(*layout):
    *labelled, _ = layout
    is_serving = labelled == ["sim-310p", "qwen3.5", "", TP]
    return pytest.param(*layout, id=_label(labelled), marks=[pytest.mark.serving] * is_serving)


def _engines(deployment, device, model, transfer, flag):
    """Start the engines that `vllm serve` would start with `flag`."""
    if flag == DP:
        return [deployment.engine(device, model, transfer, dp_rank=rank) for rank in range(2)]
    return [deployment.engine(device, model, transfer, **OPTIONS[flag])]


def _total(engines, name, direction):
    return sum(each.metric(f"ascend_kv_transfer_{name}", direction=direction) for each in engines)


@pytest.mark.parametrize(
    ("device", "model", "prefill", "decode", "names"), [_layout(*each) for each in LAYOUTS]
)
def test_each_layout_reaches_the_decoder(
    deployment, checkpoint, device, model, prefill, decode, names
):
    prefillers, decoders = (
        _engines(deployment, device, checkpoint(model), connector(names[0], role), flag)
        for role, flag in (("producer", prefill), ("consumer", decode))
    )

    def answer(name, prompts, loaded):
        before = sum(decoder.loaded_tokens() for decoder in decoders)
        answers = disaggregate(name, prefillers, decoders, prompts, 3)
        assert sum(decoder.loaded_tokens() for decoder in decoders) - before == loaded, name
        return answers

    for seed, name in enumerate(names):
        for engine in *prefillers, *decoders:
            engine.switch_connector(name)
        # Whole blocks in two steps, a part of a block, and nothing to transfer.
        whole, partial, single, ending = random_prompts([257, 18, 1, 30], seed)
        answers = answer(name, [whole, partial, single], loaded=256 + 17)
        # The first decoder now holds the first 256 tokens of this one.
        answers += answer(name, [whole + ending], 286 if decode == NO_PREFIX_CACHING else 30)

        assert all(_total([each], "bytes", "out") for each in prefillers)
        assert _total(decoders, "bytes", "in") == _total(prefillers, "bytes", "out")
        assert _total(decoders, "failures", "in") == _total(prefillers, "failures", "out") == 0
        assert_agrees(checkpoint(model), answers, exact=device == "cpu")


def _counted(server, name, direction):
    return server.metric(f"vllm:ascend_kv_transfer_{name}_total", f'direction="{direction}"')


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "device", "model", "prefill", "decode"), CASES, ids=map(_label, CASES)
)
def test_a_pair_gives_one_servers_tokens(
    deployment, checkpoint, name, device, model, prefill, decode
):
    flags = {"prefill": prefill.split(), "decode": decode.split()}
    prefiller, decoder, proxy = deployment.pair(name, device, checkpoint(model), **flags)
    *prompts, ending = random_prompts([1, 2, 17, 128, 129, 130, 257, 600, 150], seed=0)
    answers = at_once(lambda prompt: proxy.answer(prompt, NEW_TOKENS), prompts)
    decoder.settle()
    assert decoder.loaded_tokens() == sum(len(prompt) - 1 for prompt in prompts)

    # The decoder now holds the first part of this one.
    before = decoder.loaded_tokens()
    answers.append(proxy.answer(prompts[-2] + ending, NEW_TOKENS))
    decoder.settle()
    if DP not in decode and "--no-" not in decode:
        assert decoder.loaded_tokens() - before == 150

    prefiller.settle()
    assert _counted(decoder, "bytes", "in") == _counted(prefiller, "bytes", "out") > 0
    assert _counted(decoder, "seconds", "in") > 0
    assert _counted(decoder, "failures", "in") == _counted(prefiller, "failures", "out") == 0
    if prefill == DP:
        assert all(prefiller.metrics("vllm:ascend_kv_transfer_bytes_total", '"out"'))
    assert_agrees(checkpoint(model), answers, exact=device == "cpu")
    assert [a.tokens for a in answers] == at_once(lambda a: cold(decoder, a.prompt), answers)


@pytest.mark.full
def test_an_int8_cache(deployment, export):
    _, decoder, proxy = deployment.pair(PULL, "sim-a2", export("deepseek-v3"))
    (prompt,) = random_prompts([300], seed=0)
    assert proxy.answer(prompt, NEW_TOKENS).tokens == cold(decoder, prompt)
    assert decoder.loaded_tokens() == 299


@pytest.mark.full
@pytest.mark.parametrize("name", [PULL, PUSH])
def test_pictures_beside_a_pool_with_the_model_at_two_paths(deployment, checkpoint, tmp_path, name):
    env, original = deployment.master().env, checkpoint("qwen3-vl")
    both = [connector(name, "producer"), connector(POOL, "producer", use_layerwise=True)]
    (template := tmp_path / "chat.jinja").write_text(f"{'a' * 40}{vision.IMAGE}{'b' * 40}")
    flags = ["--no-skip-tokenizer-init", "--served-model-name=tiny", f"--chat-template={template}"]
    flags += ["--limit-mm-per-prompt.video=0", "--no-enable-prefix-caching"]
    transfer = connector("MultiConnector", "producer", connectors=both)
    prefiller = deployment.serve("cpu", original, transfer, *flags, env=env)
    copy = shutil.copytree(original, tmp_path / "copy")
    decoder = deployment.serve("cpu", copy, connector(name, "consumer"), *flags)
    proxy = deployment.proxy(name, [prefiller.ready()], [decoder.ready()])

    def describe(server, seed):
        vision.picture(130, 90, seed).save(file := io.BytesIO(), "png")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
        options = {"model": "tiny", "max_tokens": 12, "ignore_eos": True, "return_token_ids": True}
        answer = server.post("chat/completions", messages=messages, **options).json()
        prefiller.settle()
        return answer["usage"]["prompt_tokens"], answer["choices"][0]["token_ids"]

    answers = [describe(proxy, seed) for seed in (0, 1, 0)]
    assert answers == [describe(decoder, seed) for seed in (0, 1, 0)]
    assert answers[0] != answers[1]
    length = answers[0][0]
    assert decoder.loaded_tokens() == 3 * (length - 1)
    # The text before another picture, and all of the same one.
    assert prefiller.loaded_tokens() == 32 + (length - 2) // 16 * 16
