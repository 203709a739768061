"""Addresses and ports. MXNet's transport takes only IPv4 numbers, and waits for ever on a wrong one."""

import errno
import fcntl
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_address

from zoo.cluster.roles import LOOPBACK
from zoo.errors import ClusterLostError, ZooError

_SIOCGIFADDR = 0x8915
_PROBE_SECONDS = 1
_PAUSE_SECONDS = 0.1
# Reserved for documentation, so only the default route leads there.
_FAR_AWAY = "192.0.2.1"


def own_address_towards(address: str) -> str:
    """Ask the routing table for this machine's address.

    Nothing is sent. MXNet's own choice may be docker0.
    """
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        return probe.getsockname()[0]


def listens(address: str, port: int) -> bool | None:
    """Say whether something listens there. It gives None if there is no answer either way."""
    try:
        with socket.create_connection((address, port), _PROBE_SECONDS) as probe:
            return probe.getsockname() != probe.getpeername()  # A socket can connect to itself.
    except ConnectionRefusedError:
        return False
    except OSError:
        return None


def wait_for(host: str, port: int | None, seconds: float) -> str:
    """Give the address of ``host``, once it has one and listens on ``port``, if that is given.

    The name is looked up each time, since a pod has none at first, and a new address after a restart.
    """
    deadline = time.monotonic() + seconds
    while True:
        address = _resolve(host)
        if address and (port is None or listens(address, port)):
            return address
        if time.monotonic() > deadline:
            cause = f"nothing listens on {address}:{port}" if address else "that name has no IPv4 address"
            raise ClusterLostError(
                f"No scheduler has answered at {host} within {seconds:g} s: {cause}. Check the address and "
                "the firewall, and that every process was started."
            )
        time.sleep(_PAUSE_SECONDS if address and ip_address(address).is_loopback else _PROBE_SECONDS)


def interface_towards(address: str) -> str:
    own = socket.inet_aton(own_address_towards(address))
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # It has no address.
                if fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))[20:24] == own:
                    return name
    raise ZooError(f"Cannot tell which network interface leads to {address}. Name it in GLOO_SOCKET_IFNAME.")


def bound_socket(address: str, port: int) -> socket.socket:
    """Take a port without listening on it yet, or refuse one that is in use."""
    bound = socket.socket()
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # As MXNet's own, which may then share it
    try:
        bound.bind((address, port))
    except OSError as error:
        bound.close()
        remedy = "Stop what is using the port, or choose another."
        if error.errno == errno.EADDRNOTAVAIL:
            remedy = "Name this machine by one of its addresses, or set DMLC_USE_KUBERNETES=1 behind a proxy."
        raise ZooError(
            f"The scheduler cannot listen on {address}:{port}: {error.strerror}. {remedy}"
        ) from error
    return bound


@contextmanager
def reserved_port() -> Iterator[int]:
    """Hold a free port on loopback, which the kernel gives to no one else meanwhile."""
    with bound_socket(LOOPBACK, 0) as holder:
        yield holder.getsockname()[1]


def _resolve(host: str) -> str | None:
    try:
        address = socket.gethostbyname(host)
    except (OSError, UnicodeError):
        return None
    if address.startswith("127.") and address != host and not host.startswith("localhost"):
        # Debian maps a machine's own name to 127.0.1.1, where no other machine can reach it.
        with suppress(OSError):
            return own_address_towards(_FAR_AWAY)
    return address
