"""The few calls to the node's Nomad agent. A job sets memory and CPU aside while a machine has them."""

import contextlib
from typing import Any, NamedTuple

import httpx

from keyvm.common.errors import KeyvmError, invalid_setting
from keyvm.server.cluster.settings import NodeSettings

JOB_PREFIX = "keyvm-workspace-"
_LEAST_MIB = 10
_ANSWER_SECONDS = 10


class Allocations(NamedTuple):
    # These nodes have an allocation of the job that should go on running.
    nodes: list[str]
    serial: int


def job_of(job_id: str, workspace_id: str, mib: int, mhz: int, node_ids: list[str]) -> dict[str, Any]:
    task = {
        "Name": "machine",
        "Driver": "raw_exec",
        "Config": {"command": "sleep", "args": ["infinity"]},
        "Resources": {"MemoryMB": max(mib, _LEAST_MIB), "CPU": max(mhz, 1)},
        "LogConfig": {"Disabled": True, "MaxFiles": 1, "MaxFileSizeMB": 1},
    }
    group = {
        "Name": "machine",
        "Tasks": [task],
        "EphemeralDisk": {"SizeMB": 10},
        # Only its owner may start a machine, and only in a new epoch.
        "ReschedulePolicy": {"Attempts": 0, "Unlimited": False},
        "Update": {"MaxParallel": 0},
        "Migrate": {"HealthCheck": "task_states", "MinHealthyTime": 0},
    }
    among = {"LTarget": "${node.unique.id}", "Operand": "set_contains_any", "RTarget": ",".join(node_ids)}
    return {
        "ID": job_id,
        "Type": "service",
        "NodePool": "all",
        "Meta": {"workspace_id": workspace_id},
        "Constraints": [among],
        "TaskGroups": [group],
    }


def _goes_on(allocation: dict[str, Any]) -> bool:
    is_wanted = allocation["DesiredStatus"] == "run" and not allocation["DesiredTransition"]["Migrate"]
    return is_wanted and allocation["ClientStatus"] in ("pending", "running")


class Nomad:
    def __init__(self, settings: NodeSettings) -> None:
        token = settings.nomad_token
        self._client = httpx.AsyncClient(
            base_url=f"{settings.nomad_url.rstrip('/')}/v1",
            headers={"X-Nomad-Token": token.get_secret_value()} if token else {},
            # With a transport of its own it reads no proxy from the environment, but does read SSL_CERT_FILE.
            transport=httpx.AsyncHTTPTransport(
                limits=httpx.Limits(max_connections=None, max_keepalive_connections=8)
            ),
        )

    async def aclose(self) -> None:
        await self._client.aclose()

    async def _call(
        self, method: str, path: str, body: object = None, *, after: int = 0, seconds: float = 0, **query: str
    ) -> httpx.Response:
        """Call Nomad. With `after`, wait up to `seconds` for an answer that is newer than that index."""
        if after:
            query |= {"index": str(after), "wait": f"{seconds}s"}
        try:
            response = await self._client.request(
                method, path, json=body, params=query, timeout=seconds * 1.1 + _ANSWER_SECONDS
            )
            problem = None if response.is_success else response.text[:300]
        except httpx.HTTPError as error:
            problem = repr(error)
        if problem is not None:
            hint = "Check the node's Nomad agent, KEYVM_NOMAD_URL and KEYVM_NOMAD_TOKEN."
            raise KeyvmError(
                "dependency_unavailable",
                f"Nomad failed: {problem}",
                reason="nomad_unavailable",
                hint=hint,
                retryable=True,
            )
        return response

    async def own_node_id(self) -> str:
        if not (client := (await self._call("GET", "/agent/self")).json()["stats"].get("client")):
            hint = "Set KEYVM_NOMAD_URL to the client on this host."
            raise invalid_setting("That Nomad agent is no client.", hint)
        return str(client["node_id"])

    async def node(self, node_id: str) -> tuple[str, bool]:
        """Return the node's name, and whether it takes allocations."""
        node = (await self._call("GET", f"/node/{node_id}", stale="true")).json()
        return node["Name"], node["SchedulingEligibility"] == "eligible" and node["Status"] == "ready"

    async def submit(self, job_id: str, workspace_id: str, mib: int, mhz: int, node_ids: list[str]) -> None:
        """Submit the job, and return once Nomad has placed it or found no room."""
        reply = (
            await self._call("POST", "/jobs", {"Job": job_of(job_id, workspace_id, mib, mhz, node_ids)})
        ).json()
        path = f"/evaluation/{reply['EvalID']}"
        after = reply["EvalCreateIndex"]
        await self._call("GET", path, after=after, seconds=_ANSWER_SECONDS)

    async def allocations(self, job_id: str, after: int = 0, seconds: float = 0) -> Allocations:
        response = await self._call("GET", f"/job/{job_id}/allocations", after=after, seconds=seconds)
        nodes = [one["NodeID"] for one in response.json() if _goes_on(one)]
        return Allocations(nodes, int(response.headers["X-Nomad-Index"]))

    async def stop(self, job_id: str, *, purges: bool = True) -> None:
        """Try to stop the job; the keeper stops strays later. A drain never sees a purged job end."""
        with contextlib.suppress(KeyvmError):
            await self._call("DELETE", f"/job/{job_id}", purge=str(purges).lower())

    async def jobs(self) -> set[str]:
        return {one["ID"] for one in (await self._call("GET", "/jobs", prefix=JOB_PREFIX)).json()}
