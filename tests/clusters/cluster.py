"""A cluster of three hosts that run machines, and a front that only takes requests."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
from harness import Daemon, Workspace, jails_using, kill_and_wait, wait_until

from clusters.servers import S3, S3_ENV, SCRATCH, Host, NomadAgent, Postgres

API_PORT, PORTS_PORT = 7400, 7410


class Node(Daemon):
    """To a test it is a daemon, whose workspaces may be anywhere in the cluster."""

    def __init__(self, cluster, host, memory_mib, **env):
        env |= {"KEYVM_NODE_ADDRESS": f"{host.address}:7420", "KEYVM_LISTEN": f"{host.address}:{API_PORT}"}
        super().__init__(cluster.folder / host.name / "home", **cluster.env | env)
        self.cluster, self.host, self.name, self._usual_env = cluster, host, host.name, self.env
        self.launcher, self.command, self.arguments = host.enter, ["cluster", "node"], ["--allow-plain-http"]
        self.nomad = NomadAgent(cluster.folder / host.name / "nomad", host, memory_mib)

    @property
    def url(self):
        return f"http://{self.host.address}:{API_PORT}" if self.host.enter else super().url

    def start(self):
        self.home.mkdir(exist_ok=True)
        shutil.copy(self.cluster.source / "api-key", self.home)
        return super().start()

    def folder_of(self, workspace_id):
        return (
            (
                self.cluster.node_of(workspace_id) or self.cluster.node_of(workspace_id, "last_node") or self
            ).home
            / "machines"
            / workspace_id
        )

    def own_machine_pids(self, workspace_id):
        return super().machine_pids(workspace_id)

    def machine_pids(self, workspace_id):
        return [pid for node in self.cluster.nodes for pid in node.own_machine_pids(workspace_id)]

    def delete_workspaces(self, keep=()):
        self.delete_own_workspaces(keep)

    def restart(self, **env):
        """With other settings, until it recovers."""
        self.kill(signal.SIGTERM)
        self.env = self._usual_env | {name: str(value) for name, value in env.items()}
        self.start()
        self.cluster.wait_for_open(*self.cluster.workers)

    def reach(self, workspace):
        """The same workspace, with its requests sent to this node."""
        return Workspace(self, workspace.reply)

    def cut_power(self):
        self.host.cut_off()
        self.kill()
        self.nomad.stop()
        for process in jails_using(self.home):
            kill_and_wait(process.pid)

    def _is_settled(self):
        with contextlib.suppress(httpx.TransportError):
            return self.api.get("/v1/health").is_success
        return not self.is_alive()

    def recover(self):
        if self.host.enter:
            self.host.connect()
        if not self.nomad.is_alive:
            self.nomad.start()
        self.nomad.wait()
        self.nomad.set_eligible(bool(self.host.enter))
        if self.is_alive():
            wait_until(self._is_settled, "it to have a lease, or to give up")
        if self.is_alive() and self.env != self._usual_env:
            self.kill(signal.SIGTERM)
        if not self.is_alive():
            self.env = self._usual_env
            self.start()


class Cluster:
    def __init__(self, folder, **env):
        assert SCRATCH in os.environ, "Run this with `./run test cluster`, which makes its namespaces."
        self.folder, self.source, self._stack = folder, folder / "source", contextlib.ExitStack()
        self.postgres, self.s3 = Postgres(folder / "postgres"), S3(folder / "s3")
        self.env = S3_ENV | env | {"KEYVM_DATABASE_URL": self.postgres.url, "KEYVM_S3_URL": self.s3.url}
        self.env |= {"KEYVM_PORTS_LISTEN": f"0.0.0.0:{PORTS_PORT}"}
        self.nodes = []

    def keyvm(self, *arguments, **env):
        """As the operator runs it, in the home that the cluster is made of."""
        own = Daemon(self.source, **self.env | env).env
        return subprocess.run(
            [sys.executable, "-m", "keyvm", *arguments], env=own, capture_output=True, text=True
        )

    def start(self, memory_mib=16_384):
        for server in (self.postgres, self.s3):
            self._stack.callback(server.stop)
            server.launch()
        for host in map(Host, (None, 1, 2, 3)):
            self._stack.callback(host.close)
            self.nodes.append(
                node := Node(self, host, memory_mib, KEYVM_SECRETS_KEY_FILE=self.source / "secrets.key")
            )
            self._stack.callback(self._end, node)
            node.nomad.launch()
            if not host.enter:
                node.nomad.wait()
        self.front, *self.workers = self.nodes
        for server in (self.postgres, self.s3):
            server.wait()
        self.migration = self.keyvm("cluster", "migrate")
        assert self.migration.returncode == 0, self.migration.stderr
        self.recover()
        return self

    def recover(self):
        """From whatever a test has done."""
        for server in (self.postgres, self.s3):
            if not server.is_alive:
                server.start()
        with ThreadPoolExecutor() as pool:
            list(pool.map(Node.recover, self.nodes))
        self.wait_for_open(*self.workers)

    def wait_for_open(self, *wanted):
        """Until the database says so, and a renewal of each lease has told every node."""
        members = "SELECT name, is_open, lease_until FROM cluster_nodes WHERE lease_until > now()"
        wait_until(
            lambda: (
                {row["name"] for row in self.postgres.query(members) if row["is_open"]}
                == {one.name for one in wanted}
            ),
            "the nodes to open",
        )
        alive = {node.name for node in self.nodes if node.is_alive()}
        for _ in range(2):
            seen = [row for row in self.postgres.query(members) if row["name"] in alive]
            wait_until(
                lambda seen=seen: not any(row in seen for row in self.postgres.query(members)), "the leases"
            )

    def leave_open(self, *wanted):
        for node in self.workers:
            if node.nomad.is_alive:
                node.nomad.set_eligible(node in wanted)
        self.wait_for_open(*wanted)

    def placement(self, subject_id):
        return next(
            iter(self.postgres.query("SELECT * FROM cluster_placements WHERE id = %s", subject_id)), None
        )

    def node_of(self, subject_id, column="node"):
        node_id = (self.placement(subject_id) or {}).get(column)
        return next((node for node in self.nodes if node.nomad.id == node_id), None)

    def allocations(self, workspace_id):
        """The node's name and the MiB of each that should run."""
        found = self.front.nomad.call("GET", "/allocations", params={"resources": "true"})
        return [
            (one["NodeName"], one["AllocatedResources"]["Tasks"]["machine"]["Memory"]["MemoryMB"])
            for one in found
            if workspace_id in one["JobID"]
            and one["DesiredStatus"] == "run"
            and one["ClientStatus"] in ("pending", "running")
        ]

    def status(self):
        return json.loads(self.keyvm("cluster", "status", "--json").stdout)

    def leftovers(self):
        """What must be gone some time after the last workspace."""
        rows = self.postgres.query("SELECT id FROM cluster_placements WHERE kind = 'workspace'")
        folders = [
            one
            for node in self.nodes
            for kind in ("machines", "checkpoints")
            for one in node.home.glob(f"{kind}/*")
        ]
        jobs = [one["ID"] for one in self.front.nomad.call("GET", "/jobs")]
        return [*rows, *folders, *jobs, *self.s3.keys("workspaces")]

    def require_clean(self):
        self.front.delete_workspaces()
        with contextlib.suppress(AssertionError):
            wait_until(lambda: not self.leftovers(), "the last traces to go", 60)
        assert self.leftovers() == []

    def _end(self, node):
        if node.is_alive():
            node.kill(signal.SIGTERM)
        node.nomad.stop()
        leaked = jails_using(node.home)
        # Nomad's tasks outlive its agent.
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if str(node.nomad.folder) in f"{process.cmdline()} {process.cwd()}":
                    kill_and_wait(process.pid)
        for process in leaked:
            kill_and_wait(process.pid)
        assert not leaked
        if (node.home / "daemon.log").exists():
            assert not [line for line in node.log.splitlines() if "Traceback" in line]

    def tear_down(self):
        with self._stack:
            if self.nodes and all(node.is_alive() for node in self.nodes):
                self.require_clean()
