"""Comparing egress policies, so that a ceiling can hold one down. No I/O.

A ceiling is a policy itself. Policies come as they are stored, because checking a long one again is slow.
"""

import functools
import ipaddress
from collections.abc import Mapping
from typing import Any, NamedTuple

from keyvm.models.egress import MAX_ALLOWED, EgressPolicy, Mode
from keyvm.resources.egress.policy import Range

Stored = Mapping[str, Any]


class _Policy(NamedTuple):
    mode: Mode
    allow: tuple[str, ...]


def _hashable(policy: Stored) -> _Policy:
    return _Policy(policy.get("mode", "internet"), tuple(policy.get("allow", ())))


def _as_range(entry: str) -> Range | None:
    try:
        return ipaddress.ip_network(entry)
    except ValueError:
        return None


def _covered(entries: tuple[str, ...], by: tuple[str, ...]) -> list[str]:
    """Return the entries that allow nothing more than some entry of `by` does."""
    domains = set(by)
    ranges = set(filter(None, map(_as_range, by)))
    lengths = {one.prefixlen for one in ranges}

    def is_covered(entry: str) -> bool:
        if inner := _as_range(entry):
            return any(inner.supernet(new_prefix=one) in ranges for one in lengths if one <= inner.prefixlen)
        wildcards = (f"*{entry[at:]}" for at, character in enumerate(entry) if character == ".")
        return entry in domains or not domains.isdisjoint(wildcards)

    return list(filter(is_covered, entries))


@functools.lru_cache(maxsize=1024)
def _excess(policy: _Policy, ceiling: _Policy) -> str | None:
    if ceiling.mode == "internet":
        return None
    if policy.mode in ("internet", "registries") and policy.mode != ceiling.mode:
        return f"the mode {policy.mode}"
    covered = set(_covered(policy.allow, ceiling.allow))
    return next((entry for entry in policy.allow if entry not in covered), None)


@functools.lru_cache(maxsize=1024)
def _narrowed(policy: _Policy, ceiling: _Policy) -> _Policy:
    if not _excess(policy, ceiling):
        return policy
    if policy.mode == "internet":
        return ceiling
    # Two entries either have nothing in common, or one contains the other.
    both = dict.fromkeys(_covered(policy.allow, ceiling.allow) + _covered(ceiling.allow, policy.allow))
    mode: Mode = (
        "registries" if policy.mode == ceiling.mode == "registries" else "allowlist" if both else "none"
    )
    return _Policy(mode, tuple(both)[:MAX_ALLOWED])


def excess(policy: Stored, ceiling: Stored | None) -> str | None:
    """Name the first thing that the policy allows and the ceiling does not."""
    return _excess(_hashable(policy), _hashable(ceiling or {}))


def narrowed(policy: Stored, ceiling: Stored | None) -> EgressPolicy:
    """Return the policy that allows only what both do."""
    mode, allow = _narrowed(_hashable(policy), _hashable(ceiling or {}))
    return EgressPolicy.model_construct(mode=mode, allow=list(allow))
