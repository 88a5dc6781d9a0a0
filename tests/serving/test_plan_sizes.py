"""A plan, which has no weights and makes its values up, finds what the started server has."""

import json
import shutil
from importlib.metadata import version

import pytest

from ascend_overlay.plan.sizing import search
from ascend_overlay.simulator import settings
from tests.support import offline
from tests.support.exports import build_compressed
from tests.support.families import FAMILIES
from tests.support.models import tiny_model
from tests.support.processes import command
from tests.support.published import PUBLISHED

GIB = 0.5
CARD = {settings.MEMORY_GIB: str(GIB)}
OPTIONS = {"max_model_len": 512, "max_num_seqs": 8, "max_num_batched_tokens": 256}
ONLY_A2 = ("gemma3", "deepseek-v3.2", "deepseek-v4", "gemma4")
OTHERS = ("llama", "qwen3", "gpt-oss", "gemma4", "deepseek-v4", "qwen2.5-vl", "qwen3-vl")
RECIPES = ("awq", "gptq-int8", "compressed-mixed", "compressed-fp8")


def _cases(cases, *in_ci):
    return [pytest.param(*x, marks=[] if x in in_ci else pytest.mark.full) for x in cases]


def _without_weights(model, folder):
    ignored = shutil.ignore_patterns("*.safetensors", "*.index.json")
    return str(shutil.copytree(model, folder / "model", ignore=ignored))


def _flags(options):
    flags = ["--cudagraph-capture-sizes", *map(str, offline.CAPTURE_SIZES)]
    for name, value in options.items():
        flags += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return flags


def _of_worker(worker):
    runner = worker.model_runner
    return runner.resolver.names(), list(getattr(runner.graph_runner, "sizes", ()))


def _of_server():
    llm = offline.newest()
    workers, kernels = llm.collective_rpc(_of_worker), {}
    for role, names in (pair for own, _ in workers for pair in own.items()):
        kernels.setdefault(role, set()).update(names.split("|"))
    return llm.llm_engine.vllm_config.cache_config.kv_cache_size_tokens, kernels, workers[0][1]


def _compare(driver, chip, model, folder, **options):
    own, options = driver(f"sim-{chip}", **CARD), OPTIONS | options
    sizes = own(search.plan, [_without_weights(model, folder), *_flags(options)], chip, GIB)
    assert not sizes.blockers
    has_processor = any(model.glob("*processor_config.json"))
    # In a new process, as the harness's card would still hold an earlier model's masks.
    with offline.engine(own, model, skip_tokenizer_init=not has_processor, **options) as call:
        started = call(_of_server)
    kernels = {role: set(names) for role, names in sizes.kernels.items()}
    assert (sizes.cache_tokens, kernels, sizes.graphs) == started
    assert sizes.cache_tokens
    return sizes


@pytest.mark.parametrize(
    ("name", "chip"),
    _cases(
        [(x, y) for x in (*FAMILIES, *OTHERS) for y in ("310p", "a2")[x in ONLY_A2 :]],
        ("qwen3.5", "310p"),
    ),
)
def test_a_family_gets_the_cache_and_kernels_of_its_plan(driver, checkpoint, tmp_path, name, chip):
    _compare(driver, chip, checkpoint(name), tmp_path)


@pytest.mark.parametrize(
    ("name", "chip"),
    _cases([("llama-c8", "a2"), ("qwen3-mixed", "310p"), ("qwen3-moe", "a2")]),
)
def test_an_export_is_planned_from_its_description(driver, export, tmp_path, name, chip):
    _compare(driver, chip, export(name), tmp_path)


@pytest.mark.parametrize("recipe", _cases([(x,) for x in RECIPES], (RECIPES[0],)))
def test_another_format_is_planned_from_its_config(driver, quantized, tmp_path, recipe):
    _compare(driver, "a2", quantized(recipe), tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("size", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_one_rank_stands_for_all_of_its_stage(driver, checkpoint, tmp_path, size):
    options = {size: 2, "enable_expert_parallel": True}
    sizes = _compare(driver, "a2", checkpoint("deepseek-v3"), tmp_path, **options)

    assert len(sizes.weight_bytes) == 2


def test_an_engine_of_several_holds_and_reads_its_share_of_the_experts(driver, tmp_path):
    model = PUBLISHED["Qwen3-30B-A3B"]
    folder = model._replace(config=model.config | {"num_hidden_layers": 2}).save(tmp_path)
    flags = [str(folder), *_flags(OPTIONS), "-dp", "4", "-pp", "2", "--enable-expert-parallel"]

    sizes = driver("sim-a2", **CARD)(search.plan, flags, "a2", 8)

    assert not sizes.blockers
    attention, expert, head = 2 * 2048 * 128 * (2 * 32 + 2 * 4), 6 * 2048 * 768, 2 * 2048 * 151936
    # In vLLM 0.34, each stage of this model has both the embedding and the head.
    tables = head * (2 if version("vllm").startswith("0.34.") else 1)
    assert sizes.weight_bytes == [pytest.approx(attention + 32 * expert + tables, rel=0.02)] * 2
    least = 2 * attention + head
    assert least < sizes.decode_step_bytes < 1.05 * least + 2 * 8 * expert


def test_a_model_that_is_too_large_gets_flags_with_which_it_starts(driver, tmp_path):
    model = PUBLISHED["Qwen3-8B"]
    folder = model._replace(config=model.config | {"num_hidden_layers": 2}).save(tmp_path)
    call, flags = driver("sim-310p", **CARD), [str(folder), *_flags(OPTIONS)]

    sizes = call(search.plan, flags, "310p", 2)

    assert sizes.weight_bytes == [pytest.approx(3.05 * 2**30, rel=0.01)]
    assert sizes.cache_tokens is None
    (blocker,) = sizes.blockers
    assert blocker.edits == {"--tensor-parallel-size": "4"}
    assert "It has 2.00 GiB" in blocker.why


@pytest.mark.full
@pytest.mark.parametrize("flag", ["--kv-cache-memory-bytes", "--num-gpu-blocks-override"])
def test_a_cache_that_is_too_large_is_left_out(driver, checkpoint, flag):
    flags = [str(checkpoint("qwen3")), *_flags(OPTIONS), flag, str(2**31)]

    (blocker,) = driver("sim-310p", **CARD)(search.plan, flags, "310p", GIB).blockers

    assert blocker.edits == {flag: None}


@pytest.mark.full
def test_a_context_with_no_room_for_decode_steps_is_planned_without_them(driver, checkpoint):
    flags = [str(checkpoint("qwen3")), *_flags(OPTIONS | {"max_model_len": 2})]

    sizes = driver("sim-a2", **CARD)(search.plan, flags, "a2", GIB)

    assert (sizes.blockers, sizes.decode_step_bytes) == ([], None)
    assert sizes.cache_tokens


@pytest.mark.full
def test_compressed_weights_are_counted_as_they_were_before(driver, checkpoint, tmp_path):
    call, model = driver("sim-310p", **CARD), build_compressed(tmp_path / "export")
    flags = [_without_weights(model, tmp_path), *_flags(OPTIONS)]

    sizes = call(search.plan, flags, "310p", GIB)
    floats = call(search.plan, [str(checkpoint("qwen3")), *_flags(OPTIONS)], "310p", GIB)
    divided = call(search.plan, [str(model), *_flags(OPTIONS), "-tp", "2"], "310p", GIB)

    assert (sizes.blockers, sizes.graphs) == ([], offline.CAPTURE_SIZES)
    # The two layers have 30 tiles of 128 by 256 bytes, and 3,584 rows with a scale and a bias.
    saved = floats.weight_bytes[0] - sizes.weight_bytes[0]
    values = sum(x.numel() for name, x in tiny_model("qwen3").named_parameters() if "_proj" in name)
    assert saved == pytest.approx(2 * values - 30 * 128 * 256 - 3584 * 12, abs=2**12)
    (warning,) = sizes.warnings
    assert "counted uncompressed" in warning
    assert "compressed for --tensor-parallel-size 1" in divided.blockers[0].why


@pytest.mark.full
def test_a_context_that_is_too_long_gets_the_length_that_fits(driver, tmp_path):
    call = driver("sim-a2", **CARD)
    flags = [str(PUBLISHED["Llama-3.1-8B"].save(tmp_path)), "--enforce-eager"]

    (blocker,) = call(search.plan, flags, "a2", 29).blockers
    length = blocker.edits["--max-model-len"]
    mended = call(search.plan, [*flags, "--max-model-len", length], "a2", 29)

    assert not mended.blockers
    assert int(length) <= mended.cache_tokens < 1.1 * int(length)


@pytest.mark.full
def test_the_command_corrects_the_parallel_size(tmp_path):
    model = PUBLISHED["Qwen3-8B"]
    folder = model._replace(config=model.config | {"num_hidden_layers": 2}).save(tmp_path)
    cards = "ASCEND_RT_VISIBLE_DEVICES"
    line = f"{cards}=0,1,2", "vllm", "serve", str(folder), "-tp", "3", *_flags(OPTIONS)

    result = command("plan", "--chip", "310p", "--memory", "2", "--json", "--", *line)

    assert result.returncode == 1, result.stderr
    report = json.loads(result.stdout)
    assert report["weight_bytes"] == [pytest.approx(1.54 * 2**30, rel=0.01)] * 2
    edits = [(each["what"], *each["edits"].values()) for each in report["blockers"]]
    assert edits == [(cards,), ("--tensor-parallel-size", "2"), ("the model's size", "4")]
    assert report["command"].endswith("--tensor-parallel-size 4")
    assert " -tp " not in report["command"]
