"""What the daemon counts for Prometheus. No label holds a key, a path or anything else that users choose."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)


def _timing(name: str, meaning: str, *labels: str) -> Histogram:
    return Histogram(
        name, meaning, labels, namespace="keyvm", unit="seconds", buckets=_SECONDS, registry=REGISTRY
    )


def _gauge(name: str, meaning: str, *labels: str) -> Gauge:
    return Gauge(name, meaning, labels, namespace="keyvm", registry=REGISTRY)


REQUESTS = _timing("request", "From a request to the start of its answer", "route", "status")
OPERATIONS = _timing("operation", "From an operation's acceptance to its end", "kind", "state")
WAKES = _timing("wake", "From a call to a parked workspace until its agent answers", "residency")
COLD_BOOTS = Counter(
    "keyvm_cold_boots", "Starts that lost a workspace's memory", ["reason"], registry=REGISTRY
)
LOOP_FAILURES = Counter(
    "keyvm_loop_failures",
    "Errors after which a background loop was started again",
    ["loop"],
    registry=REGISTRY,
)
WORKSPACES = _gauge("workspaces", "By residency if they run, and else by state", "state")
MEMORY = _gauge("memory_bytes", "What workspaces may have in all, and what they have been promised", "kind")
DISK = _gauge("disk_free_bytes", "On the disk of KEYVM_HOME")
BUCKET = Counter(
    "keyvm_bucket_bytes", "What a node has sent to S3 or fetched", ["direction"], registry=REGISTRY
)
