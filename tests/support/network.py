"""A network of its own, holding only loopback, for programs that listen on every interface."""

import fcntl
import os
import socket
import struct
import sys

_GET_FLAGS, _SET_FLAGS = 0x8913, 0x8914  # SIOCGIFFLAGS, SIOCSIFFLAGS
_UP = 0x1


def isolated(*command):
    """`command`, to be run from the repository's root. Its children end when it does."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    namespaces = "--net", "--pid", "--mount-proc", "--kill-child"
    return ["unshare", *as_root, *namespaces, sys.executable, "-m", __spec__.name, *command]


def require_isolation():
    interfaces = [name for _, name in socket.if_nameindex()]
    with socket.socket() as handle:
        flags = [
            fcntl.ioctl(handle, _GET_FLAGS, struct.pack("40s", n.encode())) for n in interfaces
        ]
    up = [name for name, found in zip(interfaces, flags, strict=True) if found[16] & _UP]
    assert up == ["lo"], "Mooncake listens on every interface, so run this through make."


if __name__ == "__main__":
    if sys.argv[1] == "--isolate":
        os.execvp("unshare", isolated(*sys.argv[2:]))
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    os.execvp(sys.argv[1], sys.argv[1:])
