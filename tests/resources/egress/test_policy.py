"""The rules for names and addresses, with no packet sent."""

import ipaddress
from ipaddress import ip_address, ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from keyvm.models.egress import EgressPolicy
from keyvm.resources.egress.policy import Allowed, may_dial, may_dial_mirror, parse_host
from keyvm.resources.egress.proxies import Proxies

METADATA = ["169.254.169.254", "168.63.129.16", "100.100.100.200", "fd00:ec2::254", "::ffff:169.254.169.254"]
INTERNAL = [
    "127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "100.64.0.1", "224.0.0.1",
    "255.255.255.255", "::1", "::", "fe80::1", "fc00::1", "64:ff9b::a00:1", "2002:a00:1::",
]  # fmt: skip


@pytest.mark.parametrize("address", INTERNAL + METADATA)
def test_internal_addresses_are_not_dialled(address):
    assert not may_dial(ip_address(address), [ip_network("203.0.113.0/24")])


def test_public_and_permitted_addresses_are():
    assert may_dial(ip_address("9.9.9.9"), [])
    assert may_dial(ip_address("2620:fe::fe"), [])
    assert may_dial(ip_address("10.1.2.3"), [ip_network("10.1.0.0/16")])
    assert not may_dial(ip_address("9.9.9.9"), [], is_own=True)


def test_a_mirror_may_be_private_but_not_a_metadata_service():
    assert may_dial_mirror(ip_address("10.1.2.3"))
    assert not any(may_dial_mirror(ip_address(address)) for address in METADATA)


@given(st.ip_addresses(v=4))
def test_wrapping_an_address_in_ipv6_gains_nothing(address):
    for wrapped in (f"::ffff:{address}", f"64:ff9b::{address}", 0x2002 << 112 | int(address) << 80):
        assert may_dial(ipaddress.IPv6Address(wrapped), []) <= may_dial(address, [])


@pytest.mark.parametrize(
    ("host", "admitted"),
    [("Example.TEST.", True), ("a.example.test", False), ("a.b.wild.test", True), ("wild.test", False),
     ("notwild.test", False), ("xn--bcher-kva.test", True), ("192.0.2.9", True), ("192.0.3.9", False)],
)  # fmt: skip
def test_an_allowlist_matches_whole_labels(host, admitted):
    policy = EgressPolicy(
        mode="allowlist", allow=[" EXAMPLE.test", "*.wild.test", "bücher.test", "192.0.2.0/24"]
    )
    assert Allowed(policy).admits(parse_host(host)) is admitted


@pytest.mark.parametrize(
    "entry", ["", "*", "https://a.test", "a.test:443", "a b", "10.0.0.1/8", "0x7f000001"]
)
def test_an_entry_that_would_not_work_is_refused(entry):
    with pytest.raises(ValidationError, match="write a domain"):
        EgressPolicy(mode="allowlist", allow=[entry])


@given(st.text() | st.from_regex(r"[0-9a-fx:.%\r\n -]+", fullmatch=True))
def test_whatever_a_guest_names_is_refused_or_safe_in_a_header(text):
    try:
        host = str(parse_host(text))
    except ValueError:
        return
    assert set(host) <= set("abcdefghijklmnopqrstuvwxyz0123456789_-.:")


def test_the_hosts_proxy_settings_choose_by_port_and_exempt_by_name_and_range(monkeypatch):
    monkeypatch.setenv("http_proxy", "http://plain.test:1")
    monkeypatch.setenv("https_proxy", "user:secret@secure.test:2")
    monkeypatch.setenv("no_proxy", ".corp.test, 10.0.0.0/8")
    proxies = Proxies()
    assert [proxies.choose("a.test", port).port for port in (80, 443, 22)] == [1, 2, 2]
    assert [proxies.choose(parse_host(host), 443) for host in ("a.corp.test", "10.0.0.1")] == [None, None]
    assert "secret" not in repr(proxies.choose("a.test", 443))
