"""Sleep and new weights, against transformers on the checkpoint that was given last."""

import gc
import json
import os
import shutil
from functools import cache, partial
from types import SimpleNamespace

import pytest
import requests
import torch

from ascend_overlay.errors import OverlayError
from ascend_overlay.simulator.settings import MEMORY_GIB
from tests.serving.replays import assert_replays_like_eager_steps
from tests.serving.scenarios import DEVICES, case
from tests.support import drafts, harness, offline, stepping, vision
from tests.support.agreement import assert_agrees, assert_matches
from tests.support.models import random_prompts
from tests.support.new_weights import (
    held,
    llm,
    reload,
    reload_without_room,
    save_changed,
    save_trained,
    send,
)
from tests.support.server import serve_forked

OPTIONS = {"max_model_len": 256, "max_num_seqs": 4, "cudagraph_capture_sizes": [2]}
OPTIONS |= {"enable_sleep_mode": True, "kv_cache_memory_bytes": 2**28}
PROMPTS = random_prompts([140, 5], seed=0)  # the first fills a block on every device
# A setting that no other file gives, so that its models have left nothing on the measured card.
OWN_CARD = {MEMORY_GIB: "3"}
FAMILIES = "llama", "qwen3-moe", "qwen3.5-moe", "granite", "deepseek-v3", "gemma3", "deepseek-v4"


@pytest.fixture(scope="module")
def trained(checkpoint, tmp_path_factory):
    @cache
    def save(name, seed=1, only=""):
        return save_trained(checkpoint(name), tmp_path_factory.mktemp(name) / "new", seed, only)

    return save


def _serves(call, device, model, cached=0):
    answers = call(offline.generate, PROMPTS, 4)
    assert_agrees(model, answers, exact=device == "cpu")
    assert cached is None or answers[0].cached_tokens == cached
    return answers


def _fails(call):
    (answer,) = call(offline.generate, PROMPTS[:1], 4)
    assert (answer.finish_reason, answer.tokens) == ("error", [])


def _cycle(call, model):
    """What vLLM's documentation tells a trainer to do. Returns the bytes held in sleep."""
    call(llm, "sleep", level=2)
    asleep = call(offline.in_workers, held)
    call(llm, "wake_up", tags=["weights"])
    call(send, model)
    call(llm, "wake_up", tags=["kv_cache"])
    return asleep[0]


@pytest.fixture(scope="module", params=[case(x, full=x != "sim-310p") for x in DEVICES])
def served(request, driver, checkpoint):
    with harness.load(driver(*request.param, **OWN_CARD), checkpoint("qwen3"), **OPTIONS) as call:
        yield SimpleNamespace(call=call, device=request.param[0])


@pytest.mark.parametrize("cycles", [2, pytest.param(20, marks=pytest.mark.full)])
def test_cycles_leave_the_memory_level(served, trained, cycles):
    call, asleep, awake = served.call, [], []
    (first,) = call(offline.in_workers, held)
    for number in range(cycles):
        model = trained("qwen3", seed=1 + number % 3)
        asleep.append(_cycle(call, model))
        _serves(call, served.device, model)
        awake += call(offline.in_workers, held)
    print(f"{served.device}: {first} bytes at first, {asleep} asleep, {awake} awake")
    if served.device != "cpu":
        assert max(asleep) < 0.05 * first
        assert len(set(asleep)) == len(set(awake)) == 1
        assert_replays_like_eager_steps(served, random_prompts([126, 3], seed=8), 5)


def test_a_failed_reload_changes_nothing(served, checkpoint, trained, tmp_path):
    call, good, new = served.call, checkpoint("qwen3"), trained("qwen3")
    call(reload, weights_path=str(good))
    _serves(call, served.device, good)
    key = "model.layers.1.self_attn.o_proj.weight"  # which vLLM's loader would do without
    cut = shutil.copytree(new, tmp_path / "cut")
    os.truncate(cut / "model.safetensors", 10**5)
    other = shutil.copytree(new, tmp_path / "other")
    config = json.loads((new / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    for path, reason in [
        (save_changed(new, tmp_path / "short", lambda x: x.pop(key)), "lacks .*1.self_attn.o_proj"),
        (cut, "did not load"),
        (other, "differs from the served model in rms_norm_eps"),
        (tmp_path, "did not load"),
        (7, "weights_path must name a checkpoint"),
    ]:
        with pytest.raises(OverlayError, match=reason):
            call(reload, weights_path=path)
    for pairs, reason in [
        ([(key, torch.full((128, 512), torch.nan))], "o_proj.weight is not finite"),
        ([("model.norm.weight", torch.ones(3))], "did not load"),
        ([("made.up", torch.ones(3))], "made"),
        (["model.norm.weight"], "pairs of a name and a tensor"),
    ]:
        with pytest.raises(OverlayError, match=reason):
            call(reload, weights_iterator=pairs)
    with pytest.raises(OverlayError, match=r"as they were.*the trainer has gone"):
        call(send, new, breaks_on_rank=0)
    _serves(call, served.device, good, cached=128)
    with pytest.raises(OverlayError, match=r"no room.*as they were"):
        call(llm, "collective_rpc", partial(reload_without_room, new, 1))
    _serves(call, served.device, good)


def test_weights_come_in_parts(served, checkpoint, trained):
    call, device, new = served.call, served.device, trained("qwen3")
    call(llm, "sleep", level=2)
    with pytest.raises(OverlayError, match="asleep"):
        call(_resume)
    call(llm, "wake_up")
    _fails(call)
    call(send, checkpoint("qwen3"), but="k_proj")
    _fails(call)
    call(send, trained("qwen3", only="k_proj"), only="k_proj")
    _serves(call, device, trained("qwen3", only="k_proj"))
    call(send, new, but="k_proj")  # to a model that is whole
    call(llm, "sleep", level=1)
    call(send, new, only="k_proj")
    call(llm, "wake_up")
    _serves(call, device, new)


def _resume():
    offline.newest().llm_engine.engine_core.engine_core.resume_scheduler()


def test_running_requests_go_on_with_the_new_weights(served, checkpoint, trained):
    served.call(reload, weights_path=str(checkpoint("qwen3")))
    for answer in served.call(_reload_while_serving, trained("qwen3")):
        assert len(answer.tokens) == 10
        later = answer._replace(
            prompt=answer.prompt + answer.tokens[:4],
            tokens=answer.tokens[4:],
            logprobs=answer.logprobs[4:],
        )
        assert_agrees(trained("qwen3"), [later], exact=served.device == "cpu")


def _reload_while_serving(model):
    steps = iter(range(1000))
    planned = [stepping.Planned(x, {"max_tokens": 10, "logprobs": 0}) for x in PROMPTS]
    outputs = stepping.serve(planned, lambda: next(steps) == 3 and send(model))
    return [offline.answer(output) for output in outputs]


@pytest.mark.full
def test_waking_on_a_full_card_can_be_tried_again(served, checkpoint):
    call = served.call
    call(reload, weights_path=str(checkpoint("qwen3")))
    call(llm, "sleep", level=1)
    if served.device != "cpu":
        asleep = call(offline.in_workers, held)
        assert "KV cache" in call(_wake_beside_a_trainer)
        assert call(offline.in_workers, held) == asleep
    call(llm, "wake_up")
    _serves(call, served.device, checkpoint("qwen3"))


@pytest.mark.full
def test_a_reload_with_room_for_neither_model_keeps_the_old(served, checkpoint, trained):
    call = served.call
    call(reload, weights_path=str(checkpoint("qwen3")))
    with pytest.raises(OverlayError, match="or sleep and wake_up for the old ones"):
        call(llm, "collective_rpc", partial(reload_without_room, trained("qwen3"), 2))
    _fails(call)
    call(llm, "sleep", level=1)
    call(llm, "wake_up")
    _serves(call, served.device, checkpoint("qwen3"))


def _wake_beside_a_trainer():
    from ascend_overlay.simulator.card import CARD

    taken = CARD.free - 2**27
    CARD.allocated += taken
    try:
        llm("wake_up")
    except OverlayError as error:
        return str(error)
    finally:
        CARD.allocated -= taken


@pytest.mark.full
def test_a_reload_past_the_engine_serves_no_stale_block(served, checkpoint, trained):
    served.call(reload, weights_path=str(checkpoint("qwen3")))
    _serves(served.call, served.device, checkpoint("qwen3"))
    served.call(_reload_on_the_executor, str(trained("qwen3")))
    _fails(served.call)
    served.call(offline.in_workers, held)
    _serves(served.call, served.device, trained("qwen3"))


def _reload_on_the_executor(path):
    executor = offline.newest().llm_engine.model_executor
    executor.collective_rpc("reload_weights", kwargs={"weights_path": path})


@pytest.mark.full
def test_sharded_tensors_and_unseeded_sampling(served, checkpoint):
    served.call(reload, weights_path=str(checkpoint("qwen3")))
    served.call(offline.in_workers, _sleep_and_take_own_tensors_back)
    _serves(served.call, served.device, checkpoint("qwen3"))
    drawn = []
    for _ in range(2):
        served.call(reload)
        drawn += served.call(offline.generate, PROMPTS[1:], 16, temperature=2)
    assert drawn[0].tokens != drawn[1].tokens  # as they would be, were the seed set again


def _sleep_and_take_own_tensors_back(worker):
    tensors = worker._weights.state_dict()
    worker.sleep(level=2)
    worker.wake_up()
    worker.reload_weights(tensors.items(), is_checkpoint_format=False)


_IN_CI = {("cpu", "deepseek-v3"), ("sim-a2", "qwen3-moe"), ("sim-310p", "llama")}


@pytest.mark.parametrize(
    "way",
    [
        case(x, y, full=(x, y) not in _IN_CI)
        for x in DEVICES
        for y in FAMILIES
        if (x, y) != ("sim-310p", "deepseek-v4")  # which is refused
    ],
)
def test_families(driver, checkpoint, trained, way):
    device, name = way
    if way == ("sim-310p", "gemma3"):
        name = "ministral"  # as Gemma does not run in float16
    own = driver(device, **{MEMORY_GIB: "2.9"})  # a card with nothing left by the tests above
    with harness.load(own, checkpoint(name), **OPTIONS) as call:
        before, (awake,) = _serves(call, device, checkpoint(name)), call(offline.in_workers, held)
        call(llm, "sleep", level=1)
        call(llm, "wake_up")
        assert call(offline.generate, PROMPTS, 4) == before
        asleep = _cycle(call, trained(name))
        assert device == "cpu" or asleep < 0.05 * awake
        _serves(call, device, trained(name))


@pytest.mark.full
@pytest.mark.parametrize(
    ("device", "name", "options"),
    [
        ("sim-310p", "qwen3", {"tensor_parallel_size": 2}),
        ("sim-a2", "qwen3-moe", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        ("sim-310p", "llama", {"pipeline_parallel_size": 2}),
    ],
    ids=["tp", "ep", "pp"],
)
def test_several_workers(driver, checkpoint, trained, device, name, options):
    with offline.engine(driver(device), checkpoint(name), **OPTIONS | options) as call:
        _serves(call, device, checkpoint(name))
        with pytest.raises(Exception, match="the trainer has gone"):
            call(send, trained(name), breaks_on_rank=1)
        _serves(call, device, checkpoint(name), cached=128)
        call(llm, "sleep", level=2)
        call(llm, "wake_up")
        _fails(call)
        call(reload, weights_path=str(trained(name)))
        _serves(call, device, trained(name))
        call(send, trained(name, seed=2))
        _serves(call, device, trained(name, seed=2))


@pytest.mark.parametrize("way", [case(x, "awq", full=x != "cpu") for x in DEVICES])
def test_a_quantized_model_is_read_from_its_files(driver, quantized, tmp_path, way):
    device, first = way[0], shutil.copytree(quantized(way[1]), tmp_path / "first")
    new = save_trained(first, tmp_path / "new", only="norm")
    short = save_changed(new, tmp_path / "short", lambda x: x.pop("model.norm.weight"))
    with harness.load(driver(device), new, **OPTIONS) as call:
        expected = call(offline.generate, PROMPTS, 4)
    with harness.load(driver(device), first, **OPTIONS) as call:
        before = call(offline.generate, PROMPTS, 4)
        assert before != expected
        with pytest.raises(OverlayError, match="Give weights_path alone"):
            call(send, new)
        with pytest.raises(OverlayError, match=r"model\.norm"):
            call(reload, weights_path=str(short))
        assert call(offline.generate, PROMPTS, 4) == before
        call(llm, "sleep", level=1)
        shutil.copy(new / "model.safetensors", first)
        with pytest.raises(OverlayError, match="files have changed"):
            call(llm, "wake_up")
        call(reload)
        call(llm, "wake_up")
        assert call(offline.generate, PROMPTS, 4) == expected


@pytest.mark.full
@pytest.mark.parametrize(("method", "name"), [("eagle3", "qwen3"), ("mtp", "qwen3.5")])
def test_a_draft_is_loaded_again(driver, tmp_path, method, name):
    first, config = drafts.save_pair(method, name, tmp_path / "first")
    new = save_trained(first, tmp_path / "new")
    options = OPTIONS | {"speculative_config": config | {"num_speculative_tokens": 2}}
    options["cudagraph_capture_sizes"] = [6]
    with harness.load(driver("sim-a2"), first, **options) as call:
        (awake,) = call(offline.in_workers, held)
        assert _cycle(call, new) < 0.05 * awake
        _serves(call, "sim-a2", new)


@pytest.mark.full
def test_an_image_is_encoded_again(driver, checkpoint, trained):
    name, request = "qwen3-vl", vision.prompt(5, vision.picture(64, 64, 0), 5, seed=0)
    options = OPTIONS | {"skip_tokenizer_init": False, "skip_mm_profiling": True}
    with harness.load(driver("sim-310p"), checkpoint(name), **options) as call:
        call(offline.generate, [request], 4)
        call(send, trained(name))
        (answer,) = call(offline.generate, [request], 4)
    assert_matches(answer, vision.reference_logprobs(trained(name), request, answer), exact=False)


@pytest.mark.full
def test_a_pooling_model(driver, checkpoint, trained):
    options = {"runner": "pooling", "max_model_len": 256, "skip_tokenizer_init": False}
    with harness.load(driver("cpu"), trained("bert-embed"), **options) as call:
        expected = call(offline.pool, PROMPTS, "embed")
    with harness.load(driver("cpu"), checkpoint("bert-embed"), **options) as call:
        before = call(offline.pool, PROMPTS, "embed")
        call(llm, "sleep", level=1)
        call(llm, "wake_up")
        assert call(offline.pool, PROMPTS, "embed") == before != expected
        call(reload, weights_path=str(trained("bert-embed")))
        assert call(offline.pool, PROMPTS, "embed") == expected


@pytest.mark.full
@pytest.mark.parametrize(
    ("device", "name", "flags"),
    [
        ("sim-310p", "qwen3", ["--load-format=dummy"]),
        ("cpu", "qwen3-moe", ["--data-parallel-size=2", "--api-server-count=1"]),
    ],
    ids=["dummy", "dp"],
)
def test_the_routes(driver, checkpoint, trained, tmp_path, device, name, flags):
    flags = [*flags, "--enable-sleep-mode", "--skip-tokenizer-init", "--max-model-len=256"]
    flags += ["--max-num-seqs=2", f"--kv-cache-memory-bytes={2**28}"]
    own = driver(device, VLLM_SERVER_DEV_MODE="1")
    own(_let_vllm_freeze)
    with serve_forked(own, checkpoint(name), *flags, folder=tmp_path) as server:

        def post(route, **body):
            return requests.post(f"{server.url}/{route}", json=body, timeout=300)

        def reloads():
            arguments = {"weights_path": str(trained(name))}
            return post("collective_rpc", method="reload_weights", kwargs=arguments).ok

        server.answer(PROMPTS[0], 2)
        assert name == "qwen3" or not reloads()  # while other engines may be stepping
        assert post("sleep?level=2").ok
        assert requests.get(f"{server.url}/is_sleeping", timeout=60).json()["is_sleeping"]
        if name == "qwen3":
            assert "0.0" in server.log().partition("Sleep has freed ")[2].partition(", and ")[2][:4]
            assert post("wake_up").ok
            reply = server.post("completions", prompt=PROMPTS[0])
            assert reply.status_code == 503
            assert "reload_weights" in reply.text
            assert reloads()
        else:
            assert post("wake_up?tags=weights").ok
            assert reloads()
            assert post("wake_up?tags=kv_cache").ok
        assert_agrees(trained(name), [server.answer(PROMPTS[0], 4)], exact=device == "cpu")
        assert all(post(route).ok for route in ("pause", "release_kv_cache_memory", "wake_up"))
        assert_agrees(trained(name), [server.answer(PROMPTS[0], 4)], exact=device == "cpu")


def _let_vllm_freeze():
    """Undo what the tests' drivers do to the collector."""
    gc.freeze, gc.unfreeze = offline.REAL_FREEZING
