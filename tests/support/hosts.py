"""Two "hosts": network namespaces that one cable joins to each other, and to nothing else."""

import ctypes
import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

from tests.support.server import wait_until

_CLONE_NEWNET = 0x40000000
_CABLE = "cable"
_OWN = "/proc/thread-self/ns/net"


class Host:
    def __init__(self, pid, address):
        self.pid, self.address = pid, address
        self.env = {"VLLM_HOST_IP": address, "GLOO_SOCKET_IFNAME": _CABLE}

    def enter(self):
        """Move this thread to the host, with the threads and processes that it starts."""
        with open(f"/proc/{self.pid}/ns/net") as namespace:
            _set_namespace(namespace)

    @contextmanager
    def entered(self):
        with open(_OWN) as home:
            self.enter()
            try:
                yield
            finally:
                _set_namespace(home)

    def ip(self, words):
        program = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
        with self.entered():
            subprocess.run([program, *words.split()], check=True)

    def unplug(self):
        self.ip(f"link set {_CABLE} down")


@contextmanager
def two_hosts():
    with ExitStack() as stack:
        first, second = (Host(_new_namespace(stack), f"192.0.2.{n}") for n in (1, 2))
        first.ip(f"link add name {_CABLE} type veth peer name {_CABLE} netns {second.pid}")
        for host in first, second:
            host.ip(f"address add {host.address}/24 dev {_CABLE}")
            host.ip(f"link set {_CABLE} up")
            host.ip("link set lo up")
        yield first, second


def _new_namespace(stack):
    """Return the id of a process that holds one until the stack closes."""
    holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
    stack.enter_context(holder)
    stack.callback(holder.kill)
    wait_until(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != os.readlink(_OWN), 10)
    return holder.pid


def _set_namespace(file):
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")
