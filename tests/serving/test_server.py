"""`ASCEND_OVERLAY=1 vllm serve` with a real model, over HTTP."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import pytest
import requests
import torch
from prometheus_client.parser import text_string_to_metric_families

from ascend_overlay import __version__
from tests.support import metrics
from tests.support.agreement import assert_agrees
from tests.support.models import SMOLLM2, reference_logits, reference_logprobs
from tests.support.processes import command, overlay_on
from tests.support.server import serve, wait_until

FRANCE = "The capital of France is"
COUNTING = "1, 2, 3, 4,"


@pytest.fixture(
    scope="module", params=["auto", pytest.param("sim-310p", marks=pytest.mark.serving)]
)
def server(request, tmp_path_factory):
    # An empty CUDA_VISIBLE_DEVICES makes stock vLLM sample top-k with Triton.
    env = overlay_on(request.param, CUDA_VISIBLE_DEVICES="")
    flags = "--max-model-len=1024", "--max-num-batched-tokens=256", "--max-num-seqs=16"
    flags += "--cudagraph-capture-sizes", "1", "4"  # each is slow to capture on the simulator
    flags += "--kv-cache-memory-bytes", str(2**29)  # CI may run two such servers at once
    traces = tmp_path_factory.mktemp("traces")
    profiler = {"profiler": "torch", "torch_profiler_dir": str(traces)}
    flags += "--profiler-config", json.dumps(profiler | {"torch_profiler_with_stack": False})
    with serve(SMOLLM2, *flags, env=env, folder=tmp_path_factory.mktemp("server")) as running:
        running.traces = traces
        running.simulated = request.param != "auto"
        yield running
        assert running.is_healthy()
        assert "Traceback" not in running.log()


def test_chat(server):
    assert server.chat("What is the capital of France?") == "The capital of France is Paris."


def test_start_up_logs_one_line(server):
    (line,) = [line for line in server.log().splitlines() if "patches applied" in line]
    listed = json.loads(command("list-patches", "--json").stdout)["patches"]
    applying = [patch["id"] for patch in listed if patch["status"] == "applies"]
    device = "sim-310p (simulated, no card)" if server.simulated else "cpu (no Ascend device found)"
    assert line.endswith(
        f"vLLM {metadata.version('vllm')}, device {device}, "
        f"{len(applying)} patches applied: {', '.join(applying)}"
    )


def test_metrics_say_what_the_worker_applied(server):
    text = requests.get(f"{server.url}/metrics", timeout=60).text
    found = {family.name: family.samples for family in text_string_to_metric_families(text)}
    (info,) = found["ascend_overlay_info"]
    running = __version__, metadata.version("vllm"), "sim-310p" if server.simulated else "cpu"
    assert tuple(info.labels[name] for name in ("version", "vllm", "device")) == running
    applied = re.search(r"patches applied: (.+)", server.log())[1].split(", ")
    assert [sample.labels["id"] for sample in found["ascend_overlay_patch_info"]] == applied


def test_metrics_give_the_kernels_that_the_worker_logged(server):
    logged = re.search(r"Kernels confirmed: (.+)", server.log())[1].split(", ")
    pairs = (each.split("=") for each in logged)
    expected = {f"{role} {name}" for role, names in pairs for name in names.split("|")}
    served = re.search(r"served_model_name=([^,]+)", server.log())[1]
    own = {"server": server, "model_name": served, "engine": "0", "worker": "0"}
    assert metrics.read("kernel_info", "role", "kernel", **own).keys() == expected
    assert metrics.read("max_replayed_requests", **own) == {"": 4 if server.simulated else 16}


def test_metrics_count_steps_and_requests_sampled_on_the_host(server):
    def counts():
        steps = metrics.read(metrics.STEPS, "phase", "mode", server=server)
        return steps + metrics.read(metrics.ON_HOST, "cause", server=server)

    before = counts()
    server.answer(list(range(100, 400)), 4)  # in two chunks
    expected = {"prefill eager": 2, "decode replayed": 3}
    assert counts() - before == expected | ({} if server.simulated else {"server": 1})


def test_the_start_up_log_says_nothing_of_what_does_not_run(server):
    lines = server.log().splitlines()
    (config,) = [line for line in lines if "Initializing a V1 LLM engine" in line]
    mode = "FULL_DECODE_ONLY" if server.simulated else "NONE"
    assert f"'cudagraph_mode': <CUDAGraphMode.{mode}:" in config
    assert not re.search(r"'fuse_\w+': True|flashinfer_autotune=True", config)
    untrue = re.compile("Inductor|fusions|CUDA|Triton|KV cache layout|NUMA binding")
    assert not [line for line in lines if line != config and untrue.search(line)]


def test_a_bfloat16_checkpoint_is_converted_with_a_warning_not_a_flood(server):
    warnings = re.findall(r"WARNING.*bfloat16.*float(?:16|32)", server.log())
    assert 1 <= len(warnings) <= 2


def test_concurrent_clients_get_transformers_tokens(server):
    prompts = [FRANCE, COUNTING, "def fibonacci(n):", "It was a dark and stormy night. " * 40]
    with ThreadPoolExecutor(len(prompts)) as clients:
        answers = list(clients.map(lambda prompt: server.answer(prompt, 12), prompts))
    assert_agrees(SMOLLM2, answers, exact=not server.simulated)


def test_each_profile_leaves_a_trace_of_the_worker(server):
    for prefix in "first", "second":
        settings = {"profile_prefix": prefix}
        assert requests.post(f"{server.url}/start_profile", json=settings, timeout=60).ok
        assert server.complete(FRANCE, max_tokens=1)["text"] == " Paris"
        assert requests.post(f"{server.url}/stop_profile", timeout=300).ok
        if server.simulated:
            (trace,) = server.traces.glob(f"{prefix}_*rank0*_ascend_pt/simulated_launches.json")
            assert json.loads(trace.read_text())["_npu_reshape_and_cache"] == 30  # its layers
        else:
            (table,) = server.traces.glob(f"{prefix}_*rank0*.profiler_out.txt")
            assert "_linear_pointwise" in table.read_text()


def test_streaming(server):
    lines = server.post("completions", prompt=COUNTING, max_tokens=6, stream=True).iter_lines()
    *events, done = (line.removeprefix(b"data: ") for line in lines if line)
    pieces = [json.loads(event)["choices"][0]["text"] for event in events]
    assert done == b"[DONE]"
    assert len(pieces) > 1
    assert "".join(pieces) == " 5, 6,"


def test_a_client_that_leaves_is_aborted(server):
    before = server.metric("vllm:generation_tokens_total")
    options = {"max_tokens": 900, "ignore_eos": True, "stream": True}
    with server.post("completions", prompt=COUNTING, **options) as response:
        lines = response.iter_lines()
        next(lines)
        wait_until(lambda: server.metric("vllm:num_requests_running") == 1)
    server.complete(FRANCE, max_tokens=2)
    wait_until(lambda: server.metric("vllm:num_requests_running") == 0)
    assert server.metric("vllm:generation_tokens_total") - before < 900


def test_top_logprobs_and_prompt_logprobs(server):
    choice = server.complete(FRANCE, max_tokens=1, logprobs=3, prompt_logprobs=0)
    prompt = choice["prompt_token_ids"]
    expected = reference_logprobs(SMOLLM2, [*prompt, 0], len(prompt))
    scored = zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True)
    found = [top[str(token)]["logprob"] for token, top in scored]
    found += sorted(choice["logprobs"]["top_logprobs"][0].values(), reverse=True)
    wanted = torch.cat((expected[range(len(prompt) - 1), prompt[1:]], expected[-1].topk(3).values))
    assert (torch.tensor(found) - wanted).abs().mean() < (0.05 if server.simulated else 1e-3)


def test_structured_output(server):
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Rome"]}, "big": {"type": "boolean"}},
        "required": ["city", "big"],
        "additionalProperties": False,
    }
    as_json = {"type": "json_schema", "json_schema": {"name": "city", "schema": schema}}
    answer = json.loads(server.chat("Name a city.", response_format=as_json, max_tokens=60))
    assert answer.keys() == {"city", "big"}
    assert server.chat("Hello", structured_outputs={"choice": ["ox", "yak"]}) in ("ox", "yak")
    assert re.fullmatch(r"\d{3}-x", server.chat("Hello", structured_outputs={"regex": r"\d{3}-x"}))


def test_a_seed_repeats_and_samples_differ(server):
    def draw(seed):
        options = {"temperature": 1.5, "seed": seed, "n": 3, "max_tokens": 5}
        return [choice["text"] for choice in server.choices("completions", prompt="I", **options)]

    first = draw(1)
    assert len(set(first)) == 3
    assert draw(1) == first != draw(2)


@pytest.mark.parametrize(
    ("option", "kept"),
    [
        ({"top_k": 2}, lambda p: 2),
        ({"top_p": 0.5}, lambda p: int((p.cumsum(0) < 0.5).sum()) + 1),
        ({"min_p": 0.1}, lambda p: int((p >= 0.1 * p[0]).sum())),
    ],
    ids=["top_k", "top_p", "min_p"],
)
def test_truncation_keeps_only_the_likeliest_tokens(server, option, kept):
    options = {"temperature": 1, "seed": 0, "n": 16, "max_tokens": 1, "return_token_ids": True}
    choices = server.choices("completions", prompt="My favourite colour is", **options, **option)
    logprobs = reference_logprobs(SMOLLM2, [*choices[0]["prompt_token_ids"], 0], 1)[0]
    probabilities, tokens = logprobs.exp().sort(descending=True)
    drawn = {choice["token_ids"][0] for choice in choices}
    assert len(drawn) > 1
    assert drawn <= set(tokens[: kept(probabilities)].tolist())


@pytest.mark.parametrize(
    "penalty",
    [{"repetition_penalty": 2.0}, {"frequency_penalty": 2.0}, {"presence_penalty": 2.0}],
    ids=lambda penalty: next(iter(penalty)),
)
def test_penalties_act_as_defined(server, penalty):
    choice = server.complete("Yes, no, yes, no,", max_tokens=8, ignore_eos=True, **penalty)
    prompt, tokens = choice["prompt_token_ids"], choice["token_ids"]
    logits = reference_logits(SMOLLM2, prompt + tokens, len(tokens))
    assert tokens != logits.argmax(-1).tolist()
    for step, row in enumerate(logits.clone()):
        seen = list({*prompt, *tokens[:step]})
        factor = penalty.get("repetition_penalty", 1.0)
        row[seen] = torch.where(row[seen] > 0, row[seen] / factor, row[seen] * factor)
        counts = torch.bincount(torch.tensor(tokens[:step], dtype=torch.int64), minlength=len(row))
        row -= penalty.get("frequency_penalty", 0) * counts
        row -= penalty.get("presence_penalty", 0) * (counts > 0)
        assert row.max() - row[tokens[step]] < 0.05


def test_options_that_steer_or_stop(server):
    def tokens(**options):
        return server.complete(FRANCE, **{"max_tokens": 3} | options)["token_ids"]

    (paris,) = tokens(max_tokens=1)
    assert tokens(logit_bias={"100": 100}) == [100] * 3
    assert set(tokens(allowed_token_ids=[200, 300])) <= {200, 300}
    assert tokens(stop_token_ids=[paris]) == [paris]
    assert paris not in tokens(stop_token_ids=[paris], min_tokens=3)
    assert server.complete(COUNTING, stop=["6"])["text"] == " 5, "
    assert "Paris" not in server.chat(
        "What is the capital of France?", bad_words=["Paris"], max_tokens=8
    )


def test_beam_search(server):
    options = {"use_beam_search": True, "n": 2, "max_tokens": 2}
    texts = [choice["text"] for choice in server.choices("completions", prompt=FRANCE, **options)]
    assert len(set(texts)) == 2
    assert any("Paris" in text for text in texts)


@pytest.mark.parametrize(
    "options",
    [
        {"allowed_token_ids": list(range(1025))},
        {"logit_bias": dict.fromkeys(map(str, range(1025)), 1)},
        {"stop_token_ids": list(range(100, 228)), "min_tokens": 1},  # and the model's own
        {"bad_words": ["7" * 1100]},
        {"max_tokens": 5000},
        {"seed": 2**63 - 1, "n": 2, "temperature": 1},
        {"repetition_penalty": 1e39},
        {"allowed_token_ids": [32], "bad_words": ["0"]},  # which is token 32
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_request_beyond_a_limit_fails_alone(server, options):
    response = server.post("completions", prompt=FRANCE, **options)
    assert response.status_code == 400
    assert next(iter(options)) in response.text
    assert server.complete(FRANCE, max_tokens=1)["text"] == " Paris"


def test_a_schema_that_allows_no_token_is_named(server):
    response = server.post("completions", prompt=FRANCE, structured_outputs={"json": {"$ref": "#"}})
    assert response.status_code == 400
    assert "the JSON schema" in response.json()["error"]["message"]
