"""Real servers, proxies and masters, several at a time.

Each `vllm serve` is forked from an interpreter that has imported vLLM, which saves most of a start.
"""

import itertools
import json
import multiprocessing
import os
import re
import signal
import socket
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.processes import BIN, child, overlay_on
from tests.support.server import Server, background, ignore_inherited_port, wait_until

PULL, PUSH, POOL = "MooncakeConnectorV1", "MooncakeLayerwiseConnector", "AscendStoreConnector"
HYBRID = "MooncakeHybridConnector"  # the other name of PULL
SMALL = (
    "--skip-tokenizer-init",
    "--max-model-len=1024",
    "--max-num-seqs=16",
    "--cudagraph-capture-sizes=4",  # one, as each is slow to capture on the simulator
    "--max-num-batched-tokens=256",
    "--kv-cache-memory-bytes=64M",
)
# Below the ports that the system and Mooncake pick, and apart for each process of the tests.
_PORTS = itertools.count(2000 + 4000 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]), 4)
_ROUTINE = re.compile("HTTP/1.1|Route: /")  # lines of a log that say nothing of a failure


def next_port():
    return next(_PORTS)


def connector(name, role, **extra):
    fields = {"kv_connector": name, "kv_role": f"kv_{role}", "kv_port": str(next_port())}
    return fields | {"kv_connector_extra_config": extra}


class Process:
    """With all that it has started."""

    pid: int

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    @contextmanager
    def frozen(self):
        self.signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.signal(signal.SIGCONT)

    def family(self):
        with suppress(psutil.NoSuchProcess):
            members = psutil.Process(self.pid), *psutil.Process(self.pid).children(recursive=True)
            return [each for each in members if each.status() != psutil.STATUS_ZOMBIE]
        return []

    def kill(self):
        members = self.family()
        self.signal(signal.SIGKILL)
        wait_until(lambda: not any(map(_is_alive, members)))


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


class Forked(Server, Process):
    def __init__(self, call, model, flags, env, folder, prepare):
        super().__init__(port := next_port(), str(model), folder / "server.log")
        self.folder = folder
        arguments = ["serve", self.model, "--host=127.0.0.1", f"--port={port}", *flags]
        self._fork = lambda: call(_fork, arguments, env, folder, prepare)
        self._call = call
        self.start()

    def start(self):
        self.pid = self._fork()
        return self

    def ready(self):
        wait_until(lambda: not self.family() or (self.is_healthy() and self._all_have_started()))
        assert self.family(), self.log()
        return self

    def _all_have_started(self):
        """Any one API server answers /health, but the engines' metrics may wait for another."""
        counts = re.findall(r"Started (\d+) API server processes", log := self.log())
        return log.count("Application startup complete") >= sum(map(int, counts))

    def exit_code(self):
        wait_until(lambda: not self.family(), 120)
        return os.waitstatus_to_exitcode(self._call(os.waitpid, self.pid, 0)[1])

    def is_at_rest(self):
        """No request, and every block free."""
        names = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
        held = "ascend_kv_transfer_blocks_held", "ascend_kv_pool_blocks_held"
        return not any(self.metric(f"vllm:{name}") for name in (*names, *held))

    def settle(self, seconds=30):
        wait_until(self.is_at_rest, seconds)
        assert self.is_healthy()

    def loaded_tokens(self):
        return self.metric("vllm:external_prefix_cache_hits_total")


def _fork(arguments, env, folder, prepare):
    import vllm.entrypoints.cli.serve  # noqa: F401
    from vllm.entrypoints.cli.main import main

    from tests.support.offline import import_what_workers_need

    import_what_workers_need()
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        os.chdir(folder)
        log = os.open("server.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.environ.update(env, VLLM_WORKER_MULTIPROC_METHOD="fork")
        multiprocessing.set_start_method("fork", force=True)
        ignore_inherited_port()
        if prepare:
            prepare()
        sys.argv = ["vllm", *arguments]
        main()
        os._exit(0)
    except BaseException as error:
        if isinstance(error, SystemExit) and not error.code:  # as several API servers' parent ends
            os._exit(0)
        sys.excepthook(*sys.exc_info())
    finally:
        sys.stderr.flush()
        os._exit(1)


class Master(Process):
    def __init__(self, stack, folder, flags):
        self._stack, self._folder, self._flags = stack, folder, flags
        self.port = next_port()
        self.env = {
            "MOONCAKE_MASTER": f"127.0.0.1:{self.port}",
            "MOONCAKE_GLOBAL_SEGMENT_SIZE": "256MB",
        }
        self.start()

    def start(self):
        places = {"rpc_address": "127.0.0.1", "metrics_host": "127.0.0.1"}
        places |= {"rpc_port": self.port, "metrics_port": self.port + 1}
        flags = [*(f"--{name}={value}" for name, value in places.items()), *self._flags]
        command = [BIN / "mooncake_master", *flags]
        self.pid = self._stack.enter_context(background(command, {}, self._folder / "log")).pid
        wait_until(lambda: is_listening(self.port), 60)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def interpreters():
    """Yields a function from a device to its interpreter's `call`."""
    with ExitStack() as stack:
        started = {}

        def interpreter(device):
            if device not in started:
                started[device] = stack.enter_context(child(overlay_on(device)))
            return started[device]

        yield interpreter


class Deployment(ExitStack):
    def __init__(self, interpreter, folder):
        super().__init__()
        self._interpreter, self._folders = (
            interpreter,
            (Path(folder, str(n)) for n in itertools.count()),
        )
        self.servers = []

    def folder(self):
        (folder := next(self._folders)).mkdir(parents=True)
        return folder

    def serve(self, device, model, transfer, *flags, env=None, prepare=None, base=SMALL):
        """Returns at once, so that several can start together. Call `ready` on it."""
        flags = [*base, *flags]
        if transfer:
            flags.append(f"--kv-transfer-config={json.dumps(transfer)}")
        server = Forked(self._interpreter(device), model, flags, env or {}, self.folder(), prepare)
        self.callback(server.kill)
        self.servers.append(server)
        return server

    def engine(self, device, model, transfer, **options):
        """Start an engine with no API server. `device` may also be an interpreter's `call`."""
        from tests.support.engines import Engine

        interpreter = device if callable(device) else self._interpreter(device)
        engine = Engine(interpreter, model, transfer, **options)
        self.callback(engine.close)
        return engine

    def pair(self, name, device, model, *flags, prefill=(), decode=(), extra=None, **options):
        """A prefiller, a decoder and their proxy."""
        servers = [
            self.serve(device, model, connector(name, role, **extra or {}), *flags, *own, **options)
            for role, own in (("producer", prefill), ("consumer", decode))
        ]
        prefiller, decoder = (server.ready() for server in servers)
        return prefiller, decoder, self.proxy(name, [prefiller], [decoder])

    def proxy(self, name, prefillers, decoders):
        command = [BIN / "ascend-overlay", "proxy", *["--layerwise"] * (name == PUSH)]
        return self.front(command, prefillers, decoders)

    def front(self, command, prefillers, decoders):
        port, log = next_port(), self.folder() / "log"
        for flag, servers in ("--prefill", prefillers), ("--decode", decoders):
            command += [word for server in servers for word in (flag, server.url)]
        process = self.enter_context(background([*command, f"--port={port}"], {}, log))
        front = Server(port, decoders[0].model, log)
        front.process = process
        wait_until(lambda: process.poll() is not None or front.is_healthy(), 60)
        assert process.poll() is None, front.log()
        self.servers.append(front)
        return front

    def master(self, *flags):
        return Master(self, self.folder(), flags)

    def print_logs(self):
        for server in self.servers:
            lines = [line[:400] for line in server.log().splitlines() if not _ROUTINE.search(line)]
            print(f"--- {server.url}", *lines[-40:], sep="\n")
