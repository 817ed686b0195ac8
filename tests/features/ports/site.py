"""A web server that tests put into a workspace. Its arguments are the address and the port."""

import hashlib
import http.server
import json
import socket
import sys
import threading

go_on = threading.Semaphore(0)


class Site(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self, body, *headers):
        self.send_response(200)
        for name, value in (*headers, ("Content-Length", len(body))):
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        if self.headers["Upgrade"]:
            self.wfile.write(b"HTTP/1.1 101 Go\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\nhello")
            while data := self.rfile.read1():
                self.wfile.write(data.upper())
        elif self.path == "/stream":
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\nfirst\n")
            go_on.acquire()
            self.wfile.write(b"second\n")
        elif self.path == "/garbage":
            self.wfile.write(b"\0\1\r\n\r\n")
        elif self.path == "/page":
            self.answer(b"<title>page</title><h1>From the workspace</h1>", ("Content-Type", "text/html"))
        else:
            if self.path == "/go-on":
                go_on.release()
            cookies = (
                "mine=1; Domain=example.test",
                "keyvm-port=planted",
                "__Host-keyvm-port=planted; Secure",
            )
            seen = json.dumps({"path": self.path, "headers": dict(self.headers)}).encode()
            # As careless as a server can be about other origins.
            shared = (
                ("Access-Control-Allow-Origin", self.headers["Origin"]),
                ("Access-Control-Allow-Credentials", "true"),
            )
            self.answer(seen, *(("Set-Cookie", one) for one in cookies), *shared)
        self.close_connection = True

    def do_PUT(self):
        digest, left = hashlib.sha256(), int(self.headers["Content-Length"])
        while left:
            digest.update(data := self.rfile.read(min(left, 1 << 20)))
            left -= len(data)
        self.answer(digest.hexdigest().encode())


class Server(http.server.ThreadingHTTPServer):
    address_family = socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET

    def server_bind(self):
        self.socket.bind(self.server_address)


server = Server((sys.argv[1], int(sys.argv[2])), Site)
print(flush=True)
server.serve_forever()
