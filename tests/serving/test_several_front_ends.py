"""Several API servers give one set of metrics, in which each engine's steps count once."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import metrics
from tests.support.models import random_prompts
from tests.support.server import serve_forked


@pytest.mark.full
def test_two_engines_behind_two_api_servers(driver, checkpoint, tmp_path):
    flags = "--skip-tokenizer-init", "--max-model-len=64", "--max-num-batched-tokens=64"
    flags += "--max-num-seqs=2", "--kv-cache-memory-bytes=4M", "-dp=2", "--api-server-count=2"
    flags += ("--logprobs-mode=processed_logprobs",)  # which only the host's sampler gives
    with (
        serve_forked(driver("sim-a2"), checkpoint("qwen3"), *flags, folder=tmp_path) as server,
        ThreadPoolExecutor(8) as clients,
    ):
        before = metrics.read("max_replayed_requests", "engine", "worker", server=server)
        list(clients.map(lambda x: server.answer(x, 6), random_prompts([9] * 8, seed=0)))
        on_host = metrics.read(metrics.ON_HOST, "engine", server=server, cause="server")
        served = server.metrics("vllm:request_success_total", 'finished_reason="length"')
        steps = metrics.read(metrics.STEPS, "engine", server=server, mode="replayed")
    assert before == {"0 0": 2, "1 0": 2}
    assert (on_host.total(), sorted(on_host.values())) == (8, sorted(served))
    assert (+steps).keys() == (+on_host).keys()
