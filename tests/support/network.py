"""A network of its own, holding only loopback, for programs that listen on every interface."""

import fcntl
import os
import socket
import struct
import sys

_SET_FLAGS = 0x8914  # SIOCSIFFLAGS
_UP = 0x1


def isolated(*command):
    """`command`, to be run from the repository's root. Its children end when it does."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    namespaces = "--net", "--pid", "--mount-proc", "--kill-child"
    return ["unshare", *as_root, *namespaces, sys.executable, "-m", __name__, *command]


if __name__ == "__main__":
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    os.execv(sys.argv[1], sys.argv[1:])
