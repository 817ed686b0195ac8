"""What `keyvm doctor` reports."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    subject: str
    problem: str | None = None
    # A shell command for root.
    fix: str | None = None
    # Whether `keyvm setup` may run the fix. It leaves the host's security settings to their owner.
    automatic: bool = True
