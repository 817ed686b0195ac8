"""Debian's docker-registry on loopback, and a relay that watches and breaks what passes to it."""

import base64
import contextlib
import http.server
import json
import re
import subprocess
import threading

import httpx
from harness import wait_until
from runtimes.images.building import digest

from keyvm.runtimes.host.architecture import this_architecture

USER, PASSWORD = "alice", "correct-horse-battery"
LOGIN = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
_BCRYPT_OF_PASSWORD = "$2b$04$8kA5Xj2/ZExJznec43T7HegSUcRfxR5Xx7kZ2TCqGe1KowDOK0FL."


def program(tree, name):
    """A command for a program of an unpacked Debian, with that Debian's libraries."""
    libraries = tree / this_architecture().libraries
    return [libraries / this_architecture().loader, "--library-path", libraries, tree / "usr/bin" / name]


class Registry:
    def __init__(self, debian, folder, private=False):
        self.folder = folder
        settings = {
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": str(folder / "storage")}},
            "http": {"addr": "127.0.0.1:0", "secret": "test"},
        }
        if private:
            (folder / "htpasswd").write_text(f"{USER}:{_BCRYPT_OF_PASSWORD}\n")
            settings["auth"] = {"htpasswd": {"realm": "test", "path": str(folder / "htpasswd")}}
        (folder / "config.yml").write_text(json.dumps(settings))
        command = [*program(debian, "docker-registry"), "serve", folder / "config.yml"]
        with (folder / "log").open("w") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, env={})

    def __enter__(self):
        def address():
            log = (self.folder / "log").read_text()
            assert self._process.poll() is None, log
            return re.search(r"listening on (127\.0\.0\.1:\d+)", log)

        self.host = wait_until(address, "the registry")[1]
        self._http = httpx.Client(base_url=f"http://{self.host}/v2/", auth=(USER, PASSWORD), trust_env=False)
        return self

    def __exit__(self, *_):
        self._http.close()
        self._process.kill()
        self._process.wait()

    def push(self, name, image):
        repository, _, tag = name.partition(":")
        for child in image.children:
            self.push(f"{repository}:{digest(child.manifest)}", child)
        for blob in image.blobs:
            upload = self._http.post(f"{repository}/blobs/uploads/").raise_for_status().headers["location"]
            self._http.put(f"{upload}&digest={digest(blob)}", content=blob).raise_for_status()
        headers = {"Content-Type": image.media_type}
        path = f"{repository}/manifests/{tag or 'latest'}"
        self._http.put(path, content=image.manifest, headers=headers).raise_for_status()
        return f"{self.host}/{name}"


class Relay(http.server.ThreadingHTTPServer):
    """`fault` is None, "offline", "busy", "limited", or for large blobs: "cut", "stall" or "corrupt"."""

    daemon_threads = False

    def __init__(self, registry):
        super().__init__(("127.0.0.1", 0), _Relaying)
        self.upstream, self.host = registry.host, f"127.0.0.1:{self.server_port}"
        self.fault, self.requests, self.released = None, [], threading.Event()
        self._thread = threading.Thread(target=self.serve_forever, args=(0.02,))
        self._thread.start()

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self._thread.join()
        self.server_close()

    @property
    def blob_requests(self):
        return [line for line in self.requests if "/blobs/" in line]


class _Relaying(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):
            # A client tries TLS first, and 22 begins its handshake.
            if self.server.fault != "offline" and self.rfile.peek(1)[:1] != b"\x16":
                super().handle()

    def do_CONNECT(self):
        self.server.requests.append(f"CONNECT {self.path}")
        self.send_error(502)

    def do_GET(self):
        relay = self.server
        relay.requests.append(f"GET {self.path}")
        if relay.fault == "limited" and "/manifests/" in self.path:
            body = b'{"errors": [{"code": "TOOMANYREQUESTS", "message": "pull rate limit"}]}'
            self.send_response(429)
            self.send_header("Retry-After", "0")
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)
            return
        if relay.fault == "busy" or not self.path.startswith("/"):
            self.send_error(503)
            return
        url = f"http://{relay.upstream}{self.path}"
        reply = httpx.get(url, headers=self.headers.items(), trust_env=False, verify=False)
        self.send_response(reply.status_code)
        for name, value in reply.headers.items():
            if name not in ("transfer-encoding", "connection", "accept-ranges"):
                self.send_header(name, value)
        self.end_headers()
        body, half = reply.content, len(reply.content) // 2
        fault = relay.fault if half > 50_000 else None
        self.wfile.write(body[:half])
        if fault == "stall":
            relay.released.wait()
        if fault != "cut":
            self.wfile.write(body[half:][::-1] if fault == "corrupt" else body[half:])
