"""Rendezvous by file: a server writes its address to the shared file system, where clients look it up."""

import socket
from pathlib import Path

from msgspec import Struct, field

from dist_runtime.system import files, network


class Endpoint(Struct, frozen=True):
    """Where a server listens."""

    addresses: list[str]  # the likeliest first
    port: int
    token: str = ""  # a secret that admits those who could read the file
    host: str = field(default_factory=socket.gethostname)

    def publish(self, path: Path) -> None:
        files.write(path, self, mode=0o600)

    def addresses_to_try(self) -> list[str]:
        """The addresses that can lead to the server from this machine."""
        return network.addresses_to_try(self.host, self.addresses)


def look_up(path: Path) -> Endpoint | None:
    """The endpoint in this file, or None if it has not been published yet."""
    return files.read_if_present(path, Endpoint)
