"""Git servers on loopback, over SSH and over HTTPS, which take one key and one token."""

import asyncio
import base64
import contextlib
import http.server
import shlex
import subprocess

import asyncssh
from anyio.from_thread import start_blocking_portal


@contextlib.contextmanager
def ssh_server(root, public_key):
    """Yields the port and the server's own public key."""
    own = asyncssh.generate_private_key("ssh-ed25519")

    async def serve(process):
        program, name = shlex.split(process.command)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        git = await asyncio.create_subprocess_exec("git", program[4:], root / name.lstrip("/"), **pipes)
        feeding = asyncio.create_task(feed(process.stdin, git.stdin))
        while data := await git.stdout.read(65536):
            process.stdout.write(data)
        feeding.cancel()
        process.exit(await git.wait())

    async def feed(source, target):
        while data := await source.read(65536):
            target.write(data)
        target.close()

    async def listen():
        keys = asyncssh.import_authorized_keys(public_key)
        options = {"server_host_keys": [own], "authorized_client_keys": keys, "encoding": None}
        return await asyncssh.listen("127.0.0.1", 0, process_factory=serve, **options)

    with start_blocking_portal() as portal:
        server = portal.call(listen)
        try:
            yield server.get_port(), own.export_public_key().decode()
        finally:
            portal.call(server.close)


class GitOverHttp(http.server.BaseHTTPRequestHandler):
    """Serves the server's `root` to whoever has its `token`."""

    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        given = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic "))
        if given.decode().partition(":")[2] != self.server.token:
            self._answer(401, [("WWW-Authenticate", 'Basic realm="git"')], b"")
            return
        path, _, query = self.path.partition("?")
        env = {
            "GIT_PROJECT_ROOT": str(self.server.root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "user",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
        }
        output = subprocess.check_output(["git", "http-backend"], input=body, env=env)
        head, _, content = output.partition(b"\r\n\r\n")
        self._answer(200, [line.split(": ", 1) for line in head.decode().splitlines()], content)

    def do_POST(self):
        self.do_GET()

    def _answer(self, status, headers, content):
        self.send_response(status)
        for name, value in [*headers, ("Content-Length", len(content))]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)
