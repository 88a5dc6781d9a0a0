"""An adapter that cannot be served fails its own request or load, with the reason."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from ascend_overlay.errors import OverlayError
from tests.serving.lora.adapters import (
    RECIPES,
    Adapter,
    add_lora,
    assert_each_agrees,
    make_adapter,
    named,
    on_engine,
    plan,
    serve,
)
from tests.serving.lora.test_serving import OPTIONS
from tests.support import harness, offline
from tests.support.agreement import assert_agrees
from tests.support.models import random_prompts
from tests.support.server import serve_forked

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
LAYER = "base_model.model.model.layers.1.self_attn.q_proj"
A, B = (f"{LAYER}.lora_{letter}.weight" for letter in "AB")
PROMPTS = random_prompts([5, 20, 9], seed=0)


def _settings(**changes):
    def change(folder):
        (folder / CONFIG).write_text(
            json.dumps(json.loads((folder / CONFIG).read_text()) | changes)
        )

    return change


def _tensors(edit):
    def change(folder):
        found = edit(load_file(folder / WEIGHTS))
        save_file({name: x.contiguous() for name, x in found.items()}, folder / WEIGHTS)

    return change


def _cut(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-40])


def _moved(layer):
    return _tensors(lambda x: {name.replace(LAYER, layer): each for name, each in x.items()})


DAMAGES = {
    "no-folder": (shutil.rmtree, f"has no {CONFIG}"),
    "no-weights": (lambda folder: (folder / WEIGHTS).unlink(), f"has no {WEIGHTS}"),
    "cut-config": (_cut(CONFIG), f"{CONFIG}: .* line \\d+"),
    "cut-weights": (_cut(WEIGHTS), f"{WEIGHTS} is damaged"),
    "list-for-config": (lambda folder: (folder / CONFIG).write_text("[]"), "Expected `object`"),
    "text-for-switch": (_settings(use_rslora="false"), "Expected `bool`.*use_rslora"),
    "other-method": (_settings(peft_type="LOHA"), "'LOHA'.*peft_type"),
    "dora": (_settings(use_dora=True), "DoRA"),
    "other-rank": (_settings(r=2), "At rank 2 .* its config is not its own"),
    "empty": (_tensors(lambda x: {}), "has no weights"),
    "lone-a": (_tensors(lambda x: {A: x[A]}), "q_proj lacks its lora_B"),
    "nan": (_tensors(lambda x: x | {B: x[B] * torch.nan}), "q_proj has values that are not finite"),
    "huge-alpha": (_settings(lora_alpha=1e300), "not finite in torch.float32"),
    "integers": (_tensors(lambda x: x | {A: x[A].int()}), "lora_A.weight is no tensor of floats"),
    "vector": (_tensors(lambda x: x | {B: x[B][:, 0]}), r"shapes \[4, 128\] and \[512\]"),
    "deeper-model": (_moved(LAYER.replace("1", "7")), "for model.layers.7.self_attn.q_proj. Eith"),
    "fused-name": (_moved(LAYER.replace("q_proj", "qkv_proj")), "No layer here takes .*qkv_proj"),
}
TRAINED = {
    "rank": ("qwen3", {"r": 32}, "rank 32 is greater than max_lora_rank 16"),
    "narrower-model": ("llama", {}, r"\[256, 4\]. At rank 4 .* \[512, 4\].* for another model"),
    "head": ("qwen3", {"target_modules": ["q_proj", "lm_head"]}, "lm_head"),
    "embedding": ("qwen3", {"target_modules": ["embed_tokens"]}, "No layer .*embed_tokens"),
    "saved-norm": ("qwen3", {"modules_to_save": ["norm"]}, "modules_to_save"),
}


@pytest.fixture(scope="module")
def llm(driver, checkpoint, adapter):
    model, good = checkpoint("qwen3"), adapter("qwen3", "q-v")
    with harness.load(driver("cpu"), model, **OPTIONS, enforce_eager=True) as call:
        yield SimpleNamespace(call=call, model=model, good=good)


def _assert_fails_alone(llm, folder, reason):
    adapters = [llm.good, Adapter(named(folder), None), Adapter(None, llm.model)]
    first, failed, last = llm.call(serve, plan(adapters, PROMPTS, 2))
    assert_each_agrees(llm.model, adapters[::2], [first, last], exact=True)
    with pytest.raises(OverlayError, match=f"at {folder} cannot be served.*{reason}") as raised:
        llm.call(add_lora, adapters[1].lora)
    assert failed == str(raised.value)
    assert adapters[1].lora["lora_int_id"] not in llm.call(on_engine, "list_loras")


@pytest.mark.serving
@pytest.mark.parametrize("name", DAMAGES)
def test_a_damaged_adapter(llm, tmp_path, name):
    damage, reason = DAMAGES[name]
    damage(folder := shutil.copytree(llm.good.folder, tmp_path / "adapter"))
    _assert_fails_alone(llm, folder, reason)


@pytest.mark.parametrize("name", TRAINED)
def test_an_adapter_that_does_not_fit(llm, checkpoint, tmp_path, name):
    model, changes, reason = TRAINED[name]
    made = make_adapter(checkpoint(model), tmp_path, **RECIPES["q-v"] | changes)
    _assert_fails_alone(llm, made.folder, reason)


def test_weights_in_torchs_format_and_a_config_with_a_byte_order_mark(llm, tmp_path):
    folder = shutil.copytree(llm.good.folder, tmp_path / "adapter")
    torch.save(load_file(folder / WEIGHTS), folder / "adapter_model.bin")
    (folder / WEIGHTS).unlink()
    (folder / CONFIG).write_text((folder / CONFIG).read_text(), encoding="utf-8-sig")
    adapters = [llm.good._replace(lora=named(folder))]
    assert_each_agrees(llm.model, adapters, llm.call(serve, plan(adapters, PROMPTS[:1], 2)), True)


def test_a_worker_keeps_only_the_newest_adapters_and_those_that_are_pinned(llm, tmp_path):
    loras = [named(shutil.copytree(llm.good.folder, tmp_path / str(n))) for n in range(5)]
    ids = [lora["lora_int_id"] for lora in loras]
    for number, lora in enumerate(loras, 1):
        _settings(lora_alpha=number)(tmp_path / str(number - 1))
        llm.call(add_lora, lora)
        llm.call(on_engine, "pin_lora", ids[0])
    assert llm.call(on_engine, "list_loras") == {ids[0], *ids[-2:]}
    assert llm.call(offline.in_worker, _num_copies) == 3
    assert [llm.call(on_engine, "remove_lora", ids[0]) for _ in range(2)] == [True, False]
    assert llm.call(offline.in_worker, _num_copies) == 2


def _num_copies(worker):
    return len(worker.model_runner.adapters._copies)


def _allow_loading():
    import os

    os.environ["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"


def test_the_servers_routes(driver, checkpoint, adapter, tmp_path):
    first, second = adapter("qwen3", "q-v"), adapter("qwen3", "uneven")
    folder = shutil.copytree(first.folder, tmp_path / "adapter")
    flags = ["--enable-lora", f"--lora-modules=tuned={folder}", "--enforce-eager"]
    flags += "--skip-tokenizer-init", "--max-model-len=64", "--kv-cache-memory-bytes=1M"
    (prompt,), host = random_prompts([40], seed=1), driver("cpu")
    host(_allow_loading)
    with serve_forked(host, checkpoint("qwen3"), *flags, folder=tmp_path) as server:

        def load(name, path, **others):
            return server.post("load_lora_adapter", lora_name=name, lora_path=str(path), **others)

        def check(name, expected):
            assert_agrees(expected.merged, [server.answer(prompt, 4, model=name)], exact=True)

        check("tuned", first)
        _cut(WEIGHTS)(folder)
        assert f"{WEIGHTS} is damaged" in load("tuned", folder, load_inplace=True).text
        assert load("absent", tmp_path / "absent").status_code == 404
        check("tuned", first)
        shutil.copytree(second.folder, folder, dirs_exist_ok=True)
        assert load("tuned", folder, load_inplace=True).ok
        check("tuned", second)

        assert load("other", first.folder).ok  # which takes the place of the first in the catalog
        shutil.rmtree(folder)
        refused = server.post("completions", model="tuned", prompt=prompt)
        assert (refused.status_code, f"has no {CONFIG}" in refused.text) == (400, True)
        check("other", first)
        assert server.post("unload_lora_adapter", lora_name="other").ok
        assert server.post("completions", model="other", prompt=prompt).status_code == 404
