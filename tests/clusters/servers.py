"""Real PostgreSQL, SeaweedFS and Nomad, and hosts that are network namespaces on one bridge."""

import contextlib
import json
import signal
import subprocess
from pathlib import Path

import httpx
import psutil
import psycopg
from harness import kill_and_wait, wait_until
from obstore.store import S3Store

SCRATCH = "KEYVM_TEST_CLUSTER"
BRIDGE, FRONT = "hosts", "10.77.0.1"
DEPLOY = Path(__file__).parents[2] / "deploy"
# With no credentials given, S3 clients ask a cloud's metadata address for some.
S3_ENV = {
    "AWS_ACCESS_KEY_ID": "test-key",
    "AWS_SECRET_ACCESS_KEY": "test-secret",
    "AWS_REGION": "us-east-1",
    "AWS_ENDPOINT": f"http://{FRONT}:8333",
}
_NOT_ROOT = ["unshare", "--user", "--map-user=1000", "--map-group=1000"]


def ip(*arguments, inside=()):
    subprocess.run([*inside, "ip", *map(str, arguments)], check=True)


class Server:
    def __init__(self, folder, command, env=None):
        self.folder, self._command, self._env = folder, list(map(str, command)), env
        self.process = None
        folder.mkdir(parents=True, exist_ok=True)

    @property
    def is_alive(self):
        return bool(self.process) and self.process.poll() is None

    def launch(self):
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                self._command, env=self._env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def wait(self):
        def answers():
            assert self.is_alive, (self.folder / "log").read_text()[-4000:]
            with contextlib.suppress(httpx.HTTPError, psycopg.OperationalError):
                return self.answers()

        wait_until(answers, type(self).__name__)

    def start(self):
        self.launch()
        self.wait()

    def stop(self, number=signal.SIGKILL):
        """With all that it has started."""
        if self.is_alive:
            children = psutil.Process(self.process.pid).children(recursive=True)
            kill_and_wait(self.process.pid, number)
            self.process.wait()
            for child in children:
                if child.is_running():
                    kill_and_wait(child.pid)


class Postgres(Server):
    url = f"postgresql://keyvm@{FRONT}/postgres"

    def __init__(self, folder):
        programs, data = max(Path("/usr/lib/postgresql").glob("*/bin")), folder / "data"
        super().__init__(folder, [*_NOT_ROOT, programs / "postgres", "-D", data, "-h", FRONT, "-k", ""])
        initdb = [programs / "initdb", "--no-sync", "--locale=C", "--encoding=UTF8", "--username=keyvm", data]
        subprocess.run([*_NOT_ROOT, *initdb], check=True, capture_output=True)
        (data / "pg_hba.conf").write_text("host all keyvm 10.77.0.0/24 trust\n")

    def query(self, text, *values):
        with psycopg.connect(self.url, autocommit=True, row_factory=psycopg.rows.dict_row) as connection:
            cursor = connection.execute(text, values or None)
            return cursor.fetchall() if cursor.description else None

    def answers(self):
        return self.query("SELECT 1")


class PgBouncer(Server):
    """It has its default settings, under which each client keeps a connection for its whole session."""

    url = f"postgresql://keyvm@{FRONT}:6432/postgres"

    def __init__(self, folder):
        super().__init__(folder, [*_NOT_ROOT, "pgbouncer", folder / "pgbouncer.ini"])
        (folder / "users").write_text('"keyvm" ""')
        own = f"listen_addr = {FRONT}\nunix_socket_dir =\nauth_type = trust\nauth_file = {folder}/users"
        (folder / "pgbouncer.ini").write_text(f"[databases]\n* = host={FRONT}\n[pgbouncer]\n{own}\n")

    def answers(self):
        with psycopg.connect(self.url) as connection:
            return connection.execute("SELECT 1").fetchall()


class S3(Server):
    url = "s3://keyvm/test"

    def __init__(self, folder):
        options = ["-master.volumeSizeLimitMB=1024", "-volume.max=64", "-volume.minFreeSpace=100MiB"]
        options += ["-master.telemetry=false", "-s3.port.iceberg=0", "-master.electionTimeout=200ms"]
        command = [
            "weed",
            "server",
            "-s3",
            "-dir=/tmp",
            "-ip=127.0.0.1",
            f"-s3.ip.bind={FRONT}",
            *options,
        ]
        # Its sockets have fixed names in /tmp.
        own_tmp = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /tmp && exec "$@"', folder]
        super().__init__(folder, [*own_tmp, *command, "-s3.config=/tmp/s3.json"])
        credentials = {"accessKey": S3_ENV["AWS_ACCESS_KEY_ID"], "secretKey": S3_ENV["AWS_SECRET_ACCESS_KEY"]}
        identity = {"name": "keyvm", "credentials": [credentials], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        config = {name.lower(): value for name, value in S3_ENV.items()}
        self.objects = S3Store.from_url(f"{self.url}/v1", config=config, client_options={"allow_http": True})

    def answers(self):
        """Its filer makes the bucket, and can store a file only once the rest is up."""
        httpx.get(S3_ENV["AWS_ENDPOINT"], trust_env=False)
        made = httpx.put(
            "http://127.0.0.1:8888/buckets/keyvm/ready", content=bytes(2048), trust_env=False, timeout=30
        )
        return made.is_success

    def keys(self, folder):
        return {one["path"]: one["size"] for one in self.objects.list(folder).collect()}


class Host:
    """Without a number it is the tests' own namespace, which has the servers."""

    def __init__(self, number=None):
        self.name, self.address, self.enter, self._holder = "front", FRONT, [], None
        if number:
            self.name, self.address = f"host{number}", f"10.77.0.{10 + number}"
            hold = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
            self._holder = subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            self._holder.stdout.readline()
            self.enter = ["nsenter", f"--net=/proc/{self._holder.pid}/ns/net"]
            ip(
                "link",
                "add",
                self.name,
                "up",
                "type",
                "veth",
                "peer",
                "name",
                BRIDGE,
                "netns",
                self._holder.pid,
            )
            ip("address", "add", f"{self.address}/24", "dev", BRIDGE, inside=self.enter)
            for link in ("lo", BRIDGE):
                ip("link", "set", link, "up", inside=self.enter)
            self.connect()

    def connect(self):
        ip("link", "set", self.name, "master", BRIDGE)

    def cut_off(self):
        """Packets vanish, and neither end is told."""
        ip("link", "set", self.name, "nomaster")

    @contextlib.contextmanager
    def without_database(self):
        """Clients and the outside are still in reach, which is the harder partition."""
        rule = ["ipproto", "tcp", "dport", 5432, "blackhole"]
        ip("rule", "add", *rule, inside=self.enter)
        try:
            yield
        finally:
            ip("rule", "delete", *rule, inside=self.enter)

    def close(self):
        if self._holder:
            ip("link", "delete", self.name)
            self._holder.communicate()


class NomadAgent(Server):
    """A client. The front's is the server too."""

    def __init__(self, folder, host, memory_mib):
        super().__init__(
            folder,
            [
                *host.enter,
                *_NOT_ROOT,
                "nomad",
                "agent",
                "-config",
                DEPLOY / "client.hcl",
                "-config",
                folder / "own.json",
            ],
        )
        own = {
            "name": host.name,
            "data_dir": str(folder / "data"),
            "log_level": "warn",
            "advertise": dict.fromkeys(("http", "rpc", "serf"), host.address),
            "server": {"enabled": not host.enter, "bootstrap_expect": int(not host.enter)},
            "client": {
                "servers": [FRONT],
                "network_interface": BRIDGE,
                "memory_total_mb": memory_mib,
                "cpu_total_compute": 64_000,
                "gc_disk_usage_threshold": 100,
            },
        }
        (folder / "own.json").write_text(json.dumps(own))
        self.api = httpx.Client(base_url=f"http://{host.address}:4646/v1", trust_env=False, timeout=60)

    def call(self, method, path, **options):
        return self.api.request(method, path, **options).raise_for_status().json()

    def answers(self):
        self.id = self.call("GET", "/agent/self")["stats"]["client"]["node_id"]
        return self.call("GET", f"/node/{self.id}")["Status"] == "ready"

    def set_eligible(self, is_eligible):
        if is_eligible:
            self.call("POST", f"/node/{self.id}/drain", json={"DrainSpec": None, "MarkEligible": True})
        self.call(
            "POST",
            f"/node/{self.id}/eligibility",
            json={"Eligibility": "eligible" if is_eligible else "ineligible"},
        )

    def drain(self):
        self.call("POST", f"/node/{self.id}/drain", json={"DrainSpec": {"Deadline": 600 * 10**9}})
