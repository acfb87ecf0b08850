import socket

import pytest

from dist_runtime.errors import StartupError
from dist_runtime.system import network


def test_a_reserved_port_is_given_to_nobody_else_yet_can_be_served():
    port = network.reserve_port()
    only = range(port.number, port.number + 1)
    with pytest.raises(StartupError, match="wider range"):
        network.reserve_port(only)
    address = (network.LOOPBACK, port.number)
    with socket.create_server(address) as server, socket.create_connection(address):
        server.accept()[0].close()  # leaves the port in TIME_WAIT
    port.release()
    again = network.reserve_port(only)
    again.release()
    assert again.number == port.number


def test_an_unknown_interface_lists_the_known_ones():
    with pytest.raises(StartupError, match=r"no network interface 'ib9'.*'lo'"):
        network.own_addresses("ib9")
