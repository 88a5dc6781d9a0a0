"""Three adapters share two slots with plain requests, on every device."""

import shutil
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.serving.lora.adapters import (
    Adapter,
    add_lora,
    assert_each_agrees,
    named,
    on_engine,
    plan,
    serve,
)
from tests.serving.replays import MAX_LAUNCHES, assert_replays_like_eager_steps
from tests.serving.scenarios import DEVICES, case
from tests.support import harness, offline, stepping
from tests.support.models import random_prompts

OPTIONS = {"enable_lora": True, "max_loras": 2, "max_model_len": 256, "max_num_seqs": 6}
OPTIONS |= {"max_num_batched_tokens": 160, "cudagraph_capture_sizes": [4]}
# vLLM's own code runs Qwen3, and from 0.35 that of transformers runs Llama.
IN_CI = {("cpu", "qwen3"), ("sim-310p", "llama"), ("sim-a2", "qwen3")}
CASES = [
    case(device, name, full=(device, name) not in IN_CI, serving=(device, name) == ("cpu", "qwen3"))
    for device in DEVICES
    for name in ("qwen3", "llama")
]


@pytest.fixture(scope="module", params=CASES)
def llm(request, driver, checkpoint, adapter):
    device, name = request.param
    model, blocks = checkpoint(name), 34 if device == "cpu" else 7
    adapters = [adapter(name, recipe) for recipe in ("all", "q-v", "uneven")]
    options = OPTIONS | {"num_gpu_blocks_override": blocks}
    options["dtype"] = "auto" if device == "cpu" else "float16"
    with harness.load(driver(device), model, **options) as call:

        def check(adapters, prompts, max_tokens=6):
            answers = call(serve, plan(adapters, prompts, max_tokens))
            assert_each_agrees(model, adapters, answers, exact=device == "cpu")
            return [answer.cached_tokens for answer in answers]

        plain = Adapter(None, model)
        yield SimpleNamespace(call=call, check=check, device=device, adapters=adapters, plain=plain)


def test_each_request_of_a_batch_gets_its_own_adapter(llm):
    first, second, third = llm.adapters
    adapters = [first, llm.plain, second, first, third, second, third, llm.plain]
    llm.check(adapters, random_prompts([1, 17, 40, 3, 170, 9, 30, 2], seed=0))


def test_the_prefix_cache_keeps_adapters_apart(llm):
    prompts = random_prompts([130], seed=1)
    for each in (llm.plain, *llm.adapters):
        assert [llm.check([each], prompts) for _ in range(2)] == [[0], [128]]


def test_preempted_requests_go_on_with_their_adapters(llm):
    first, second, third = llm.adapters
    before = llm.call(offline.preemptions)
    llm.check([first, second, llm.plain, first, third], random_prompts([122] * 5, seed=2), 12)
    assert llm.call(offline.preemptions) > before


def test_an_adapter_that_is_replaced_in_place_misses_the_prefix_cache(llm, tmp_path):
    old, new, _ = llm.adapters
    lora, prompts = named(shutil.copytree(old.folder, tmp_path / "own")), random_prompts([130], 3)
    assert llm.check([old._replace(lora=lora)], prompts) == [0]
    shutil.copytree(new.folder, tmp_path / "own", dirs_exist_ok=True)
    assert llm.check([old._replace(lora=lora)], prompts) == [128]  # nobody has asked for it yet
    assert llm.call(add_lora, lora | {"load_inplace": True})
    assert [llm.check([new._replace(lora=lora)], prompts) for _ in range(2)] == [[0], [128]]


def test_decode_steps_are_replayed_with_any_adapters(llm):
    first, second, third = (each.lora for each in llm.adapters)
    prompts = random_prompts([20, 7, 3], seed=4)
    for loras in [first, None, second], [third, third, first], [None] * 3:
        if llm.device == "cpu":
            assert llm.call(_eager_steps, prompts, loras) == 1
        else:
            assert_replays_like_eager_steps(llm, prompts, 5, loras=loras)
    if llm.device != "cpu":
        _assert_steps_overlap(llm, prompts)


def _eager_steps(prompts, loras):
    model = offline.in_worker(lambda worker: worker.model_runner.model)
    with mock.patch.object(model, "run", wraps=model.run) as run:
        offline.generate(prompts, 5, loras=loras)
    return run.call_count


def _assert_steps_overlap(llm, prompts):
    planned = plan([llm.adapters[0], llm.plain, llm.adapters[1]], prompts, 8)
    (_, *launches), (_, *outputs) = llm.call(stepping.counts_by_step, planned)
    assert [step["tokens"] for step in launches] == [[1, 1, 1]] * 7
    assert max(sum(step["launches"].values()) for step in launches) <= MAX_LAUNCHES
    assert {step["waits"] for step in launches} == {0}
    assert {(step["waits"], step["ahead"]) for step in outputs[:-1]} == {(1, 1)}


def test_adapters_are_loaded_and_unloaded_while_requests_run(llm, tmp_path):
    """A request keeps its weights when they are unloaded, or are replaced under its name."""
    first, second, third = llm.adapters
    loras = [named(shutil.copytree(x.folder, tmp_path / x.lora["lora_name"])) for x in llm.adapters]
    adapters = [each._replace(lora=lora) for each, lora in zip(llm.adapters, loras, strict=True)]
    planned = plan(adapters, random_prompts([5, 6, 7], seed=6), 8)
    planned += plan([third._replace(lora=loras[0])], random_prompts([9], seed=7), 6, arrives=4)
    answers = llm.call(_serve_with_changes, planned, loras)
    exact = llm.device == "cpu"
    assert_each_agrees(llm.plain.merged, [first, second, third, third], answers, exact)
    listed = llm.call(on_engine, "list_loras")
    assert [lora["lora_int_id"] in listed for lora in loras[:2]] == [True, False]


def _serve_with_changes(planned, loras):
    def change():
        yield
        first, _, third = (lora["lora_path"] for lora in loras)
        shutil.copytree(third, first, dirs_exist_ok=True)
        shutil.rmtree(third)  # whose request still waits for a slot
        assert add_lora(loras[0] | {"load_inplace": True})
        assert on_engine("remove_lora", loras[1]["lora_int_id"])

    changes = change()
    return serve(planned, lambda: next(changes, None))
