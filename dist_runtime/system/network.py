"""Addresses, interfaces and ports, found without relying on any name to resolve."""

import contextlib
import ipaddress
import socket
from dataclasses import dataclass

import psutil

from dist_runtime.errors import StartupError

LOOPBACK = "127.0.0.1"
# The kernel lowers this to its own limit. socket.SOMAXCONN is only 128 in a Python built on old headers.
BACKLOG = 65_535


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def resolve_first(host: str) -> str:
    """An address of `host`, IPv4 if it has one."""
    return min(_resolve(host), key=lambda address: (":" in address, address), default=LOOPBACK)


def own_addresses(interface: str | None = None) -> list[str]:
    """The addresses at which other machines may reach this one, the likeliest first."""
    interfaces = _interfaces()
    if interface is not None:
        if interface not in interfaces.values():
            raise StartupError(
                f"{socket.gethostname()} has no network interface {interface!r} with an address. Set "
                f"hydra.launcher.network_interface to one of {sorted(set(interfaces.values()))} or to null."
            )
        return [address for address, name in interfaces.items() if name == interface]
    named = _resolve(socket.gethostname())
    addresses = [address for address in interfaces if not is_loopback(address)]
    return sorted(addresses, key=lambda address: (address not in named, ":" in address)) or [LOOPBACK]


def addresses_to_try(host: str, addresses: list[str]) -> list[str]:
    """Of the addresses that `host` published, those that lead there from here."""
    if host == socket.gethostname():
        return addresses
    # Bridges such as docker0 have the same address on every node.
    ours = _interfaces()
    return [address for address in addresses if address not in ours] or addresses


def interface_towards(address: str) -> str | None:
    """The interface by which this machine reaches `address`."""
    with socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))  # picks a route and sends nothing
        return _interfaces().get(probe.getsockname()[0])


def listen(address: str | None) -> socket.socket:
    """A listener on a free port of one address, or of all of them."""
    if address is not None:
        return socket.create_server((address, 0), family=_family(address), backlog=BACKLOG)
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", 0), family=family, dualstack_ipv6=both, backlog=BACKLOG)


@dataclass(frozen=True)
class ReservedPort:
    """A port that no other job is given, yet that a server with SO_REUSEADDR can still open."""

    number: int
    _sockets: contextlib.ExitStack

    def release(self) -> None:
        self._sockets.close()


def reserve_port(choices: range | None = None) -> ReservedPort:
    """Reserve the first free port among `choices`, or any. Raises StartupError if there is none."""
    for number in choices or [0] * 100:
        with contextlib.ExitStack() as sockets, contextlib.suppress(OSError):
            tcp = sockets.enter_context(socket.socket())
            tcp.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            tcp.bind(("", number))
            number = tcp.getsockname()[1]
            # Two jobs can both bind a TCP port until one listens. Its UDP twin is the lock.
            sockets.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("", number))
            return ReservedPort(number, sockets.pop_all())
    raise StartupError(
        f"No port of hydra.launcher.master_port is free on {socket.gethostname()}. "
        "Give a wider range (low-high), or null for any free port."
    )


def _interfaces() -> dict[str, str]:
    """Address -> interface, for the interfaces that are up; IPv4 first."""
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    entries = psutil.net_if_addrs()
    return {
        entry.address: name
        for family in (socket.AF_INET, socket.AF_INET6)
        for name in entries
        for entry in entries[name]
        if name.partition(":")[0] in up and entry.family == family and "%" not in entry.address
    }


def _resolve(host: str) -> set[str]:
    try:
        return {str(info[4][0]) for info in socket.getaddrinfo(host, None)}
    except OSError:
        return set()


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
