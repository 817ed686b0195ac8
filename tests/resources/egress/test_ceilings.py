"""Comparing policies, against what the gateway would admit under each."""

from hypothesis import given
from hypothesis import strategies as st

from keyvm.models.egress import EgressPolicy
from keyvm.resources.egress.ceilings import excess, narrowed
from keyvm.resources.egress.policy import Allowed, parse_host

ENTRIES = ["a.test", "*.a.test", "b.a.test", "*.b.a.test", "aa.test", "*.test", "192.0.2.1", "192.0.2.0/25"]
ENTRIES += ["192.0.2.0/24", "0.0.0.0/0", "2001:db8::1", "2001:db8::/32", "::/0"]
REGISTRY = "registry.example"
HOSTS = [
    "a.test",
    "b.a.test",
    "c.a.test",
    "c.b.a.test",
    "aa.test",
    "z.test",
    "test",
    "other.example",
    REGISTRY,
]
HOSTS += ["192.0.2.1", "192.0.2.2", "192.0.2.200", "198.51.100.1", "2001:db8::1", "2001:db8::2", "2001:db9::"]
POLICIES = st.sampled_from([{"mode": "none"}, {"mode": "internet"}, {}]) | st.fixed_dictionaries(
    {
        "mode": st.sampled_from(["allowlist", "registries"]),
        "allow": st.lists(st.sampled_from(ENTRIES), unique=True),
    }
)


def admitted(policy):
    allowed = Allowed(EgressPolicy(**policy))
    return {host for host in HOSTS if allowed.admits(parse_host(host), [REGISTRY])}


@given(POLICIES, POLICIES)
def test_a_narrowed_policy_admits_what_both_do(policy, ceiling):
    both = narrowed(policy, ceiling).model_dump()
    assert admitted(both) == admitted(policy) & admitted(ceiling)
    assert (excess(policy, ceiling) is None) == (admitted(policy) <= admitted(ceiling))
    assert excess(both, ceiling) is None
