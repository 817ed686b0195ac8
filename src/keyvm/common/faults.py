"""Hooks with which tests pause the daemon at named steps, or give a slow host more time."""

import os
import socket

PATIENCE = int(os.environ.get("KEYVM_TEST_PATIENCE", "1"))


def reach(point: str) -> None:
    """Report the step to the test on KEYVM_FAULT_PORT, if any, and block until it hangs up."""
    if port := os.environ.get("KEYVM_FAULT_PORT"):
        with socket.create_connection(("127.0.0.1", int(port))) as listener:
            listener.sendall(f"{point}\n".encode())
            listener.recv(1)
