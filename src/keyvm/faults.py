"""Named steps at which a test can stop the daemon, to kill something or to fill the disk."""

import os
import socket


def reach(point: str) -> None:
    """Tells whoever listens on that loopback port, and blocks until it hangs up."""
    if port := os.environ.get("KEYVM_FAULT_PORT"):
        with socket.create_connection(("127.0.0.1", int(port))) as listener:
            listener.sendall(f"{point}\n".encode())
            listener.recv(1)
