"""What tests may do to the daemon: stop it at named steps, and have it wait longer for a slow host."""

import os
import socket

PATIENCE = int(os.environ.get("KEYVM_TEST_PATIENCE", "1"))


def reach(point: str) -> None:
    """Tells whoever listens on that loopback port, and blocks until it hangs up."""
    if port := os.environ.get("KEYVM_FAULT_PORT"):
        with socket.create_connection(("127.0.0.1", int(port))) as listener:
            listener.sendall(f"{point}\n".encode())
            listener.recv(1)
