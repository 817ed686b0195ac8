"""Servers on loopback for guests to reach, or to be kept from."""

import contextlib
import http.server
import socketserver
import threading

HOST = "host.keyvm.internal"


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True


@contextlib.contextmanager
def serving(handler, address="127.0.0.1", port=0, tls=None):
    with _Server((address, port), handler) as server:
        server.daemon_threads, server.seen, server.port = True, [], server.server_address[1]
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


class Pages(http.server.BaseHTTPRequestHandler):
    """Answers from the server's `pages`, or else with the path."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.seen.append((self.path, self.headers))
        body = getattr(self.server, "pages", {}).get(self.path, self.path.encode())
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()


class Echo(socketserver.BaseRequestHandler):
    """It speaks first, and again after the client has finished."""

    def handle(self):
        self.server.seen.append(self.client_address)
        Echo.converse(self)

    def converse(self):
        with contextlib.suppress(ConnectionError):
            self.request.sendall(b"<")
            while data := self.request.recv(65536):
                self.request.sendall(data)
            self.request.sendall(b">")
