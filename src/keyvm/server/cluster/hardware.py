"""Which nodes can restore each other's memory."""

import hashlib

from keyvm.runtimes.contract import Runtime
from keyvm.runtimes.host.architecture import cpu_features
from keyvm.server.cluster.settings import ClusterSettings


async def hardware_of(runtime: Runtime, settings: ClusterSettings) -> str:
    """Name the node's hardware. Tools are left out, since a machine's own come from the bucket."""
    accelerator = (await runtime.probe(lambda _: None)).name
    digest = hashlib.sha256(f"{cpu_features()} {settings.node_pool}".encode()).hexdigest()[:8]
    return f"{runtime.name}-{accelerator}-{digest}"
