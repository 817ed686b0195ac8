"""Which limits the host enforces for a runtime, and why it does not enforce the others."""

from keyvm.runtimes.abilities import PROFILES
from keyvm.runtimes.host.cgroups import find_delegation
from keyvm.runtimes.host.findings import Finding

_DELEGATE = "keyvm stop; systemd-run --user --scope keyvm serve"
# This is what remains of each limit without the host's help, for each kind of isolation.
_OTHERWISE = {
    "virtual_machine": {
        "cpu": "The guest has only its virtual processors, but its devices' work is not counted.",
        "memory": "The guest has only its own memory, but its devices' buffers are not counted.",
        "pids": "The guest's processes are not the host's, so little depends on it.",
    },
    "user_space_kernel": {
        "cpu": "The sandbox is pinned to as many processors as it was given.",
        "memory": "The agent kills the largest command near the limit, but root in the guest can stop that.",
        "pids": "The agent allows a command 4,096 tasks, but root in the guest can lift that.",
    },
}
_SUBJECTS = {"cpu": "CPU limit", "memory": "Memory limit", "pids": "Process limit"}


def check_limits(runtime: str) -> list[Finding]:
    profile = PROFILES[runtime]
    delegation = find_delegation()
    findings = []
    for controller, subject in _SUBJECTS.items():
        problem = (
            f"not held by the host, because {delegation.problem}. {_OTHERWISE[profile.isolation][controller]}"
        )
        is_held = controller in delegation.controllers
        fix = _DELEGATE if delegation.can_be_delegated and controller == "pids" else None
        findings.append(Finding(subject) if is_held else Finding(subject, problem, fix))
    return [*findings, Finding("Disk limit")]
