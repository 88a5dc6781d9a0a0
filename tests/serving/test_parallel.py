"""Several workers give what one gives."""

import json
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from ascend_overlay.errors import OverlayError
from tests.support import harness, metrics, offline
from tests.support.agreement import MEAN_LOGPROB_ERROR, assert_agrees
from tests.support.models import random_prompts, reference_logprobs
from tests.support.network import isolated
from tests.support.processes import BIN, FORKING, ROOT, overlay_on, refusal, run, succeed
from tests.support.server import background, free_port, serve

OPTIONS = {"max_model_len": 512, "max_num_batched_tokens": 160, "kv_cache_memory_bytes": 2**23}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
FLAGS += "--skip-tokenizer-init", "--max-num-seqs=8"
RAY = "--distributed-executor-backend=ray"
RAY_DATA = "--data-parallel-backend=ray", "--api-server-count=1"
SIZES = {
    "tp": {"tensor_parallel_size": 2},
    "pp": {"pipeline_parallel_size": 2},
    "tp-pp": {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
}
# Between them: each chip, both ways to split, and a native model and a Transformers one.
IN_CI = {
    ("sim-310p", "tp", "qwen3-one-kv"),
    ("sim-a2", "pp", "llama-one-kv"),
}
MATRIX = [
    (device, split, name)
    for device in ("cpu", "sim-310p", "sim-a2")
    for split, name in (
        *(("tp", name) for name in ("llama-one-kv", "qwen3-one-kv", "qwen2")),
        *(("pp", name) for name in ("llama-one-kv", "qwen3-one-kv")),
        ("tp-pp", "qwen3-one-kv"),
    )
]
PROMPTS = random_prompts([1, 17, 129, 200], seed=0)


@pytest.mark.parametrize(
    ("device", "split", "name"),
    [pytest.param(*case, marks=[] if case in IN_CI else [pytest.mark.full]) for case in MATRIX],
)
def test_a_split_model_gives_the_single_workers_result(driver, checkpoint, device, split, name):
    model, exact = checkpoint(name), device == "cpu"
    with offline.engine(driver(device), model, **OPTIONS, **SIZES[split]) as call:
        answers = call(offline.generate, PROMPTS, 8)
        (warm,) = call(offline.generate, PROMPTS[-1:], 8)
        before = call(metrics.read, metrics.STEPS, "phase", "mode")
        call(offline.generate, PROMPTS[:1], 4)
        steps = call(metrics.read, metrics.STEPS, "phase", "mode") - before
        decoders = call(metrics.read, "kernel_info", "worker", role="decode", model_name=str(model))
        sampled = call(offline.generate, PROMPTS, 8, temperature=1)
        workers = None if exact else call(offline.in_workers, offline.take_counters)
        if split == "tp":
            assert call(offline.in_workers, _collectives) == [[[2**41 + 1, 2], [1.0, 1.0]]] * 2
        if split == "pp":
            connected, closed = zip(*call(offline.in_workers, _connect_slowly), strict=True)
            assert max(connected) < min(closed)
    assert warm.cached_tokens >= 128
    assert (steps.total(), steps["decode eager" if exact else "decode replayed"]) == (4, 3)
    assert decoders.keys() >= {"0", "1"}
    assert_agrees(model, [*answers, warm], exact)

    # Ranks that had drawn different tokens would not match these scores of the same ones.
    for answer in sampled:
        expected = reference_logprobs(model, answer.prompt + answer.tokens, 8)
        error = expected[range(8), answer.tokens] - torch.tensor(answer.logprobs)
        assert error.abs().mean() < (1e-3 if exact else MEAN_LOGPROB_ERROR)

    if exact:  # in 16 bits, two of our results differ by the rounding of both
        with harness.load(driver(device), model, **OPTIONS) as call:
            whole = [answer.prompt + answer.tokens for answer in answers + sampled]
            scored = call(offline.generate, whole, 1, prompt_logprobs=0)
        alone = torch.tensor([answer.prompt_logprobs[-8:] for answer in scored])
        together = torch.tensor([answer.logprobs for answer in answers + sampled])
        assert (alone - together).abs().mean(1).max() < 1e-4

    if workers:
        assert [counts["card"] for counts in workers] == list(range(len(workers)))
        for counts in workers:
            assert counts["collectives"]
            assert counts["replayed"]["_npu_paged_attention"]
            assert counts["kernels"]["_npu_paged_attention"] > 20


@pytest.mark.serving
def test_a_lone_request_through_three_stages(driver, checkpoint):
    model = checkpoint("ministral")  # it has three layers
    with offline.engine(driver("cpu"), model, **OPTIONS, pipeline_parallel_size=3) as call:
        answers = [call(offline.generate, [prompt], 8)[0] for prompt in PROMPTS[1:]]
        answers += call(offline.generate, random_prompts([3, 170, 40], seed=1), 8)
    assert_agrees(model, answers, exact=True)


def _connect_slowly(worker):
    """When this stage had connected to vLLM's group for tokens, and when it had closed it."""
    from vllm.distributed import get_pp_group
    from vllm.v1.worker.cpu.pp_utils import PPHandler

    stages, connected = get_pp_group(), []
    connect = stages.make_sibling_device_group

    def slowly(**options):
        group = connect(**options)
        time.sleep(0.3 * stages.is_first_rank)
        connected.append(time.monotonic())
        return group

    with mock.patch.object(stages, "make_sibling_device_group", slowly):
        PPHandler(max_num_reqs=1, device=torch.device("cpu"))
    return connected[0], time.monotonic()


def _collectives(worker):
    """The two that the 310P lacks."""
    from vllm.distributed import get_tp_group

    communicator, rank = get_tp_group().device_communicator, worker.rank
    total = communicator.all_reduce(torch.tensor([2**40 + rank, 1]).to(worker.device))
    sent = communicator.broadcast(torch.full((2,), float(rank)).half().to(worker.device), src=1)
    return [total.tolist(), sent.tolist()]


@pytest.mark.full
def test_workers_take_the_visible_cards(driver, checkpoint):
    call = driver("sim-310p", ASCEND_RT_VISIBLE_DEVICES="3,5")
    with offline.engine(call, checkpoint("qwen3"), **OPTIONS, **SIZES["tp"]):
        workers = call(offline.in_workers, offline.take_counters)
    assert [counts["card"] for counts in workers] == [3, 5]
    with pytest.raises(OverlayError, match=r"has no card, with ASCEND_RT_VISIBLE_DEVICES=3,5"):
        call(offline.start, str(checkpoint("qwen3")), **OPTIONS, tensor_parallel_size=4)


@pytest.mark.full
def test_a_refusal_from_one_of_several_workers_is_one_message(checkpoint):
    flags = *FLAGS, "--host=127.0.0.1", "--port=0", "-tp=2", "--kv-cache-memory-bytes=9G"
    env = overlay_on("sim-310p", VLLM_WORKER_MULTIPROC_METHOD="fork")
    result = run(BIN / "vllm", "serve", checkpoint("qwen3"), *flags, env=env)
    assert "Lower or drop the flag" in refusal(result)


@pytest.mark.full
def test_data_parallelism_serves_from_two_cards(checkpoint, tmp_path):
    model, env = checkpoint("qwen3"), overlay_on("sim-310p", ASCEND_RT_VISIBLE_DEVICES="3,5")
    flags = *FLAGS, "--data-parallel-size=2", "--api-server-count=1"
    with serve(model, *flags, env=env, folder=tmp_path) as server, ThreadPoolExecutor(8) as clients:
        answers = list(clients.map(lambda prompt: server.answer(prompt, 24), PROMPTS * 2))
        served = server.metrics("vllm:generation_tokens_total")
    assert_agrees(model, answers, exact=False)
    assert len(served) == 2
    assert min(served) > 0
    assert sorted(re.findall(r"Worker 0 runs on (npu:\d)", server.log())) == ["npu:0", "npu:1"]


@pytest.mark.parametrize(
    ("device", "flags"),
    [
        pytest.param("sim-310p", ["-tp=2", RAY], id="310p-tp", marks=pytest.mark.full),
        pytest.param("cpu", ["-tp=2", RAY], id="cpu-tp", marks=pytest.mark.full),
        pytest.param("sim-a2", ["-pp=2", RAY], id="a2-pp", marks=pytest.mark.full),
        pytest.param("sim-a2", ["-dp=2", *RAY_DATA], id="a2-dp", marks=pytest.mark.full),
        pytest.param("sim-a2", ["-dp=2", "-ep", *RAY_DATA], id="a2-dp-ep", marks=pytest.mark.full),
    ],
)
def test_a_ray_cluster_started_without_the_overlay(checkpoint, tmp_path, device, flags):
    model = checkpoint("qwen3-moe" if "-ep" in flags else "qwen3-one-kv")
    answers = tmp_path / "answers.json"
    script = sys.executable, "-m", "tests.support.on_ray", device, model, answers, *FLAGS, *flags
    succeed(*isolated(*script), cwd=ROOT)
    found = [offline.Answer(*fields) for fields in json.loads(answers.read_text())]
    assert_agrees(model, found, exact=device == "cpu")
    log = (tmp_path / "server.log").read_text()
    assert re.search(r"RayWorkerProc.*patches applied", log)
    if "-ep" in flags:
        assert set(re.findall(r"Worker 0 runs on (npu:\d)", log)) == {"npu:0", "npu:1"}


def _two_hosts(model):
    """The flags that both hosts have, and the second's command."""
    flags = *FLAGS, "-tp=2", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    flags += "--cudagraph-capture-sizes", "2", "8"
    return flags, [BIN / "vllm", "serve", model, *flags, "--node-rank=1", "--headless"]


@pytest.mark.full
def test_two_hosts_with_other_flags_are_refused(checkpoint, tmp_path):
    model, env = checkpoint("qwen3"), overlay_on("sim-a2", **FORKING)
    flags, second = _two_hosts(model)
    with background([*second, "--max-num-seqs=4"], env, tmp_path / "second.log"):
        first = BIN / "vllm", "serve", model, "--host=127.0.0.1", f"--port={free_port()}", *flags
        result = run(*first, env=env, cwd=tmp_path)
    assert result.returncode == 1
    assert re.search(r"hosts differ in .*--max-num-seqs \(8 and 4\)", result.stderr)


@pytest.mark.full
def test_two_hosts_through_the_multiprocessing_executor(checkpoint, tmp_path):
    model, env = checkpoint("qwen3"), overlay_on("sim-a2")
    flags, second = _two_hosts(model)
    with (
        background(second, env | {"ASCEND_RT_VISIBLE_DEVICES": "1"}, tmp_path / "second.log"),
        serve(model, *flags, env=env, folder=tmp_path) as server,
    ):
        assert_agrees(model, [server.answer(prompt, 6) for prompt in PROMPTS], exact=False)
