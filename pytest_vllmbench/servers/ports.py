"""The loopback ports that our servers listen on."""

import errno
import socket
from contextlib import ExitStack, suppress

import psutil

LOOPBACK = "127.0.0.1"


def free_port() -> int:
    """Bound without SO_REUSEPORT, so a port that an old vLLM would share does not count as free."""
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def claim_port(until: ExitStack) -> int:
    """Gives a free port that no other boot on this host gets until the stack closes.

    A server takes seconds to bind its port. If two got the same one, both runs would measure the quicker server.
    """
    # The UDP port of that number serves as a lock: the server does not need it, and a kill frees it.
    claim = until.enter_context(socket.socket(type=socket.SOCK_DGRAM))
    while True:
        port = free_port()
        try:
            claim.bind((LOOPBACK, port))
            return port
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise


def listeners(port: int) -> set[int]:
    """The local processes that listen on a port, as far as we may see them."""
    with suppress(psutil.Error):
        found = psutil.net_connections("tcp")
        return {
            c.pid
            for c in found
            if c.pid and c.status == psutil.CONN_LISTEN and c.laddr and c.laddr.port == port
        }
    return set()
