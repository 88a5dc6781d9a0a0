"""The connectors and the pool know an adapter by its content, and not by its name or folder."""

import shutil

import pytest

from tests.serving.lora.adapters import RECIPES, make_adapter, named
from tests.support import offline
from tests.support.agreement import assert_agrees
from tests.support.deployment import POOL, PULL, connector
from tests.support.engines import run_until_idle
from tests.support.models import random_prompts

(PROMPT,) = random_prompts([129], seed=0)


@pytest.fixture(scope="module")
def adapters(checkpoint, tmp_path_factory):
    folders = [tmp_path_factory.mktemp("lora") for _ in range(2)]
    model, recipe = checkpoint("qwen3"), RECIPES["q-v"]
    return [make_adapter(model, x, seed=seed, **recipe) for seed, x in enumerate(folders)]


def test_the_pool_hits_a_copy_and_misses_a_replacement(deployment, checkpoint, adapters, tmp_path):
    old, new = adapters
    transfer = connector(POOL, "both", mooncake_rpc_port="0")
    options = {"env": deployment.master().env, "enable_lora": True}
    first, second = (
        deployment.engine("cpu", checkpoint("qwen3"), transfer, **options) for _ in "12"
    )
    first.generate([PROMPT], 2, lora=old.lora)
    copy = named(shutil.copytree(old.folder, tmp_path / "copy"))
    assert_agrees(old.merged, second.generate([PROMPT], 4, lora=copy), exact=True)
    assert second.loaded_tokens() == 128

    shutil.copytree(new.folder, tmp_path / "copy", dirs_exist_ok=True)
    replaced = second.generate([PROMPT], 4, lora=copy | {"load_inplace": True})
    assert_agrees(new.merged, replaced, exact=True)
    assert_agrees(checkpoint("qwen3"), second.generate([PROMPT], 4), exact=True)
    assert second.loaded_tokens() == 128


def test_a_decoder_takes_blocks_only_of_its_own_adapter(deployment, checkpoint, adapters, tmp_path):
    prefiller, decoder = (
        deployment.engine("cpu", checkpoint("qwen3"), connector(PULL, role), enable_lora=True)
        for role in ("producer", "consumer")
    )

    def hand_over(prompt, lora):
        key = prefiller.add(prompt, 1, {"do_remote_decode": True}, lora=adapters[0].lora)
        while key not in prefiller.finished:
            prefiller.step()
        decoder.add(prompt, 4, prefiller.finished[key].kv_transfer_params, key, lora=lora)
        run_until_idle([prefiller, decoder])
        return decoder.finished[key]

    copy = named(shutil.copytree(adapters[0].folder, tmp_path / "copy"))
    assert_agrees(adapters[0].merged, [offline.answer(hand_over(PROMPT, copy))], exact=True)
    assert decoder.loaded_tokens() == 128
    # As when only the decoder has been given the new weights.
    other = hand_over(PROMPT, named(adapters[1].folder, lora_name=adapters[0].lora["lora_name"]))
    assert_agrees(adapters[1].merged, [offline.answer(other)], exact=True)
    assert decoder.loaded_tokens() == 128
    assert "has no adapter_config.json" in hand_over(PROMPT, named(tmp_path)).error.message
