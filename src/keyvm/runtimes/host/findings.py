"""What `keyvm doctor` reports."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    subject: str
    problem: str | None = None
    # This shell command, run as root, solves the problem.
    fix: str | None = None
    # With this, `keyvm setup` may run the fix. It leaves the host's security settings to their owner.
    automatic: bool = True
