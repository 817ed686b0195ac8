"""A TCP relay in front of a daemon, which records requests and can break a connection."""

import contextlib
import re
import socket
import socketserver
import threading
from urllib.parse import urlsplit

_REQUEST_LINE = re.compile(rb"(GET|POST|PUT|DELETE) (/v1/[^ ?]*)\S* HTTP/1\.1\r\n")


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True
    allow_reuse_address = True

    def __init__(self, daemon, port=0):
        super().__init__(("127.0.0.1", port), _Connection)
        self.target = ("127.0.0.1", urlsplit(daemon.url).port)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.requests = []
        self.connections = 0
        self.cuts = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *details):
        self.shutdown()
        super().__exit__(*details)

    def cut_answer(self, request_pattern, after_bytes=0, then=lambda: None):
        """Deliver the next matching request, but only so much of its answer. `then` runs before the cut."""
        self.cuts.append((request_pattern, after_bytes, then))


class _Connection(socketserver.BaseRequestHandler):
    cut = None

    def handle(self):
        self.server.connections += 1
        with socket.create_connection(self.server.target) as upstream, contextlib.suppress(OSError):
            for end in (upstream, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self.pass_answers, args=(upstream,), daemon=True).start()
            while data := self.request.recv(1 << 16):
                if line := _REQUEST_LINE.match(data):
                    self.note(f"{line[1].decode()} {line[2].decode()}")
                upstream.sendall(data)
            upstream.shutdown(socket.SHUT_RDWR)

    def note(self, request):
        if request == "GET /v1/proof":
            return
        self.server.requests.append(request)
        if self.server.cuts and re.search(self.server.cuts[0][0], request):
            self.cut = self.server.cuts.pop(0)

    def pass_answers(self, upstream):
        passed = 0
        with contextlib.suppress(OSError):
            while data := upstream.recv(1 << 16):
                if self.cut and (passed := passed + len(data)) > self.cut[1]:
                    self.request.sendall(data[: len(data) - (passed - self.cut[1])])
                    self.cut[2]()
                    break
                self.request.sendall(data)
            self.request.shutdown(socket.SHUT_RDWR)
