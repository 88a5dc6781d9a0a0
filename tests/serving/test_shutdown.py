"""SIGTERM ends the open requests, and then the server."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.server import serve_forked, wait_until

ENDLESS = {"prompt": [20], "max_tokens": 100_000, "ignore_eos": True}


@pytest.mark.parametrize("timeout", [0, pytest.param(2, marks=pytest.mark.full)])
def test_open_requests_get_an_error_and_the_server_exits(driver, checkpoint, tmp_path, timeout):
    flags = "--skip-tokenizer-init", "--enforce-eager", "--max-num-batched-tokens=64"
    flags += "--max-num-seqs=2", "--kv-cache-memory-bytes=256M", f"--shutdown-timeout={timeout}"
    with (
        ThreadPoolExecutor(2) as clients,
        serve_forked(driver("cpu"), checkpoint("long"), *flags, folder=tmp_path) as server,
    ):
        whole = clients.submit(server.post, "completions", **ENDLESS)
        stream = clients.submit(lambda: server.post("completions", stream=True, **ENDLESS).text)
        wait_until(lambda: server.metric("vllm:num_requests_running") == 2)
        server.process.terminate()
        *_, last_event, done = stream.result(60).strip().split("\n\n")
        assert server.process.wait(60) == 0
    assert done == "data: [DONE]"
    for answer in last_event, whole.result().text:
        # Told not to wait, the engine aborts them itself if it is quicker than vLLM's SIGKILL.
        aborted = timeout == 0 and '"finish_reason":"abort"' in answer
        assert aborted or ("The server shut down" in answer and "503" in answer), answer
