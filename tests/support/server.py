"""A real `vllm serve` on loopback."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial

import requests

from tests.support.offline import CAPTURE_SIZES, Answer
from tests.support.processes import BIN, FORKING


class Server:
    def __init__(self, port, model, log_path):
        self.url, self.model, self._log_path = f"http://127.0.0.1:{port}", model, log_path

    def log(self):
        return self._log_path.read_text()

    def is_healthy(self):
        with suppress(requests.ConnectionError):
            return requests.get(f"{self.url}/health", timeout=60).ok
        return False

    def post(self, path, **body):
        return requests.post(
            f"{self.url}/v1/{path}",
            json={"model": self.model, "temperature": 0} | body,
            stream=body.get("stream", False),
            timeout=600,
        )

    def choices(self, path, **body):
        response = self.post(path, **body)
        assert response.ok, response.text
        return response.json()["choices"]

    def complete(self, prompt, **body):
        return self.choices("completions", prompt=prompt, return_token_ids=True, **body)[0]

    def chat(self, text, **body):
        messages = [{"role": "user", "content": text}]
        return self.choices("chat/completions", messages=messages, **body)[0]["message"]["content"]

    def answer(self, prompt, max_tokens, **body):
        options = {"ignore_eos": True, "logprobs": 0, "return_tokens_as_token_ids": True}
        choice = self.complete(prompt, max_tokens=max_tokens, **options | body)
        logprobs = choice["logprobs"]["token_logprobs"]
        return Answer(choice["prompt_token_ids"], choice["token_ids"], logprobs, [], 0, "")

    def metrics(self, name, label=""):
        """One value for each engine."""
        lines = requests.get(f"{self.url}/metrics", timeout=60).text.splitlines()
        found = (line for line in lines if line.startswith(name + "{") and label in line)
        return [float(line.split()[-1]) for line in found]

    def metric(self, name, label=""):
        return sum(self.metrics(name, label))


def wait_until(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.2)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def background(command, env, log_path):
    with log_path.open("w") as log:
        process = subprocess.Popen(
            command,
            env=os.environ | env,
            cwd=log_path.parent,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def serve(model, *flags, env, folder, vllm=BIN / "vllm"):
    """Start the `vllm` command, as a user does."""
    return _serve(lambda words, log: background([vllm, *words], env, log), model, flags, folder)


def serve_forked(driver, model, *flags, folder):
    """Fork the server from `driver`, for a test that is not about starting. It saves the import."""
    return _serve(partial(_forked, driver), model, flags, folder)


@contextmanager
def _serve(start, model, flags, folder):
    port, log_path = free_port(), folder / "server.log"
    server = Server(port, str(model), log_path)
    words = ["serve", str(model), "--host=127.0.0.1", f"--port={port}", *flags]
    if "--cudagraph-capture-sizes" not in flags:
        words += "--cudagraph-capture-sizes", *map(str, CAPTURE_SIZES)
    with start(words, log_path) as process:
        wait_until(lambda: process.poll() is not None or server.is_healthy())
        assert process.poll() is None, server.log()
        server.process = process
        yield server
        process.terminate()
        assert process.wait(120) in (0, -signal.SIGTERM), server.log()


class _Forked:
    """What the tests use of a Popen, for a child of the driver."""

    def __init__(self, driver, words, log_path):
        self._driver, self.pid = driver, driver(_fork, words, log_path)

    def poll(self):
        return self.wait(0)

    def wait(self, seconds=None):
        return self._driver(_exit_code, self.pid, seconds)

    def terminate(self):
        if self.poll() is None:
            os.kill(self.pid, signal.SIGTERM)


@contextmanager
def _forked(driver, words, log_path):
    log_path.touch()
    process = _Forked(driver, words, log_path)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


_servers = {}  # by process id, in the driver


def _fork(words, log_path):
    import vllm.entrypoints.cli.serve  # noqa: F401

    process = multiprocessing.get_context("fork").Process(target=_main, args=(words, log_path))
    process.start()
    _servers[process.pid] = process
    return process.pid


def _main(words, log_path):
    from vllm.entrypoints.cli.main import main

    os.setsid()
    os.chdir(log_path.parent)
    log = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    for stream in 1, 2:
        os.dup2(log, stream)
    os.environ.update(FORKING)
    ignore_inherited_port()
    multiprocessing.set_start_method("fork", force=True)
    sys.argv = ["vllm", *words]
    main()


def ignore_inherited_port():
    """Stop a server from looking, as it shuts down, for another process that holds its port.

    A forked engine has inherited the socket, and vLLM raises if that ends while it looks.
    """
    from vllm.entrypoints.launchers import launcher

    launcher.find_process_using_port = lambda port: None


def _exit_code(pid, seconds):
    _servers[pid].join(seconds)
    return _servers[pid].exitcode
