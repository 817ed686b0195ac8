"""Tokens that release 664a13b signed still verify, and new ones have the same bytes."""

from datetime import UTC, datetime

import pytest

from keyvm.common.errors import KeyvmError
from keyvm.features.accounts.tokens import Tokens
from keyvm.features.ports import passes
from keyvm.store.records import SigningKeyRecord

# That release signed these with the key "secret". They expire in 2100.
PORT_LINK = (
    "sfp_eyJraW5kIjoibGluayIsImV4cGlyZXMiOjQxMDI0NDQ4MDAsInBhdGgiOiIvYSJ9"
    ".c52809d6d887670f53470b932cf2fe2dc9c21d806fed90f128e8238c9124cdc6"
)
LOG_URL_TOKEN = (
    "eyJpZCI6ICJiMSIsICJleHBpcmVzIjogNDEwMjQ0NDgwMC4wfQ=="
    ".dee5b6d72f7e5a561cb3ac1740b7f37e9154b8f699bd6ffd76d10afb2430dbe7"
)
TOOL_TOKEN = (
    "kvt_eyJrZXlfaWQiOiJrIiwicHJvamVjdF9pZCI6InAiLCJ3b3Jrc3BhY2VfaWQiOiJ3IiwiZXBvY2giOjEsInRvb2xzIjpbXSwiZXhw"
    "aXJlcyI6NDEwMjQ0NDgwMC4wfQ==.ad7a0f1bd2a54053bca46cfc3638f9ca56a41ac703c7e605a74f545f9f1e2f27"
)
CLIENT_SECRET = b"2e0b84ecf61497b3bcb6aeff284b62a97b4c6916cadb081f2154bdcc3c5ea290"

tokens = Tokens(None, SigningKeyRecord(secret="secret"))


def test_a_port_link_keeps_its_bytes():
    link = passes.Pass(kind="link", expires=4102444800, path="/a")
    assert link.sign("secret") == PORT_LINK
    assert passes.verify("secret", PORT_LINK, "link") == link


def test_a_port_link_is_refused_for_another_port_as_another_kind_or_after_its_time():
    assert not passes.verify("other", PORT_LINK, "link")
    assert not passes.verify("secret", PORT_LINK, "token")
    assert not passes.verify("secret", passes.Pass(kind="link", expires=1).sign("secret"), "link")


def test_the_tokens_of_accounts_keep_their_bytes():
    assert tokens.seal("logs", {"id": "b1"}, datetime(2100, 1, 1, tzinfo=UTC)) == LOG_URL_TOKEN
    assert tokens.claims_of_url("logs", LOG_URL_TOKEN) == {"id": "b1"}
    assert tokens.verify(TOOL_TOKEN).workspace_id == "w"
    assert tokens.signer("client").get_signature("c1") == CLIENT_SECRET


@pytest.mark.parametrize("token", ["", ".", "é.é", TOOL_TOKEN[:-1], LOG_URL_TOKEN, f"logs {LOG_URL_TOKEN}"])
def test_anything_else_is_no_tool_token(token):
    with pytest.raises(KeyvmError, match="missing, wrong or expired"):
        tokens.verify(token)
