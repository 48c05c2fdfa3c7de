"""A forked child keeps no link."""

import multiprocessing
import os
import socket

import pytest

from gateway.agent.agent import close_in_forks


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_keeps_neither_listener_nor_link_and_other_sockets_are_untouched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        close_in_forks(listener)
        address = listener.getsockname()
        worker = socket.create_connection(address, timeout=10)
        link, _ = listener.accept()
        ours, theirs = socket.socketpair()
        child = multiprocessing.get_context("fork").Process(
            target=lambda: (theirs.send(b"up"), theirs.recv(1))
        )
        child.start()
    with worker, ours, theirs:
        try:
            assert ours.recv(2) == b"up"
            assert os.get_blocking(link.fileno())
            link.close()
            assert worker.recv(1) == b""
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(address)
            assert child.is_alive()
        finally:
            ours.send(b".")
            child.join()
