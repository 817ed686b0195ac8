import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from client.support import as_json, examples, keyvm
from features.teams.asking import SECRET, SITE, ask, save_login, state_of
from features.teams.people import PASSWORD

pytestmark = pytest.mark.heavy


def test_the_manuals_examples_need_no_sign_in_on_ones_own_machine(new_server):
    server = new_server()
    script = "".join(block for page in ("teams.md", "usage.md") for block in examples(page, "sh"))
    env = server.env | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{server.env['PATH']}"}
    output = subprocess.check_output(["bash", "-ec", script], env=env, text=True)
    for printed in (
        "/console/link#token=",
        "/console/invitation#token=",
        "Revoked ci",
        "revoke_key",
        '"acme"',
        '"card_required":true',
    ):
        assert printed in output


def test_a_person_works_on_a_server_elsewhere(server, owner, tmp_path):
    laptop = SimpleNamespace(env=server.env | {"KEYVM_HOME": str(tmp_path), "KEYVM_API_URL": server.url})
    assert b"keyvm auth login" in keyvm(laptop, "keys", "ls", code=1).stderr
    keyvm(laptop, "auth", "signup", "--email", "Cli@Example.com", input=f"\ufeff{PASSWORD}\r\n".encode())
    assert (tmp_path / "sign-ins.json").stat().st_mode & 0o777 == 0o600
    keyvm(laptop, "auth", "logout")
    keyvm(laptop, "auth", "login", "--email", "cli@example.com", input=PASSWORD.encode())
    keyvm(laptop, "members", "accept", owner.invite("admin", "cli@example.com")["url"])
    assert b"projects use" in keyvm(laptop, "members", "ls", code=1).stderr
    keyvm(laptop, "projects", "use", owner.project)
    colleague = owner.colleague()
    member = colleague.user["email"]
    for name in ("CI", "laptop"):
        colleague.new_key(name=name)
    save_login(colleague)
    assert len(as_json(laptop, "members", "credentials", member)) == 3
    said = keyvm(laptop, "members", "role", member.upper(), "Billing", "--take-over", "ci").stdout.decode()
    assert said.splitlines()[1:] == ["Now yours: CI", "Ended: laptop", f"Ended: buyer at {SITE}"]
    assert sorted(one["role"] for one in as_json(laptop, "members", "ls")) == ["admin", "billing", "owner"]
    keyvm(laptop, "members", "rm", member)
    assert as_json(laptop, "audit")[0]["action"] == "remove_member"
    keyvm(laptop, "auth", "login", input=owner.json("POST", "/v1/auth/links")["url"].encode())
    assert as_json(laptop, "auth", "status")["user"] == owner.user
    assert b"unauthenticated" in keyvm(laptop, "auth", "reset", member, code=1).stderr
    assert not (tmp_path / "daemon.json").exists()


def test_the_examples_of_approvals_logins_and_agent_accounts(new_server):
    server = new_server()
    pages = ("approvals.md", "logins.md", "secrets.md")
    script = "".join(block for page in pages for block in examples(page, "sh"))
    env = server.env | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{server.env['PATH']}"}
    output = subprocess.check_output(["bash", "-ec", script], env=env, text=True)
    for printed in (
        "allowed\npending\n",
        "Denied: Rent a GPU",
        "$12.00",
        "Deleted buyer@example.com at https://shop.example.com",
        "hunter2 keyvm-secret-",
        "spare is active\nsecond-key\n",
    ):
        assert printed in output
    assert "correct horse" not in output


def test_a_person_answers_and_lends_from_the_command_line(server, owner, tmp_path):
    own = {"KEYVM_HOME": str(tmp_path), "KEYVM_API_URL": server.url, "KEYVM_SESSION_TOKEN": owner.token}
    laptop, asked = SimpleNamespace(env=server.env | own), ask(owner.key)
    laptop.env["KEYVM_SESSION_TOKEN"] = keyvm(laptop, "auth", "token").stdout.decode().strip()
    keyvm(laptop, "approvals", "allow", f" {asked['id'][-8:].upper()}", "--always")
    assert state_of(owner.key, asked) == "allowed"
    (rule,) = as_json(laptop, "approvals", "policy", "--default", "Trusted", "--budget", "$49.50")["rules"]
    policy = as_json(laptop, "approvals", "policy", "--forget", rule["id"][-8:])
    assert (policy["default"], policy["spend_limit_usd"], policy["rules"]) == ("trusted", 49.5, [])
    assert b"Exactly" in keyvm(laptop, "approvals", "rule", "Publish", "Publish 1").stdout
    keyvm(laptop, "approvals", "rule", "deploy", "Deploy", "--prefix", "--everywhere")
    assert ask(owner.key)["state"] == "allowed"
    assert b"49.50" in keyvm(laptop, "approvals", "policy", "--budget", "1,5", code=2).stderr

    typed = f"\ufeff {SECRET} \r\njbsw y3dp ehpk 3pxp\r\n".encode()
    keyvm(laptop, "logins", "add", "HTTPS://Shop.Example.com:443/login", "buyer", "--totp", input=typed)
    assert json.loads(keyvm(laptop, "logins", "reveal", SITE).stdout)["password"] == f" {SECRET} "
    assert keyvm(laptop, "agent-accounts", "set", "a", "KEY=value", code=2).stderr
    laptop.env["KEY"] = "value"
    keyvm(laptop, "agent-accounts", "set", "a", "KEY", "--from-env")
    assert [one["variable_names"] for one in as_json(laptop, "agent-accounts", "ls")] == [["KEY"]]
    keyvm(laptop, "agent-accounts", "rm", "A")
    assert owner.json("GET", "/v1/agent-accounts")["accounts"] == []


def test_limits_are_set_from_the_command_line(server, owner, tmp_path):
    own = {"KEYVM_HOME": str(tmp_path), "KEYVM_API_URL": server.url, "KEYVM_SESSION_TOKEN": owner.token}
    laptop = SimpleNamespace(env=server.env | own)
    keyvm(laptop, "projects", "ceiling", "--allow", "*.Example.test")
    assert keyvm(laptop, "projects", "ceiling").stdout.endswith(b": allowlist *.example.test\n")
    made = as_json(laptop, "keys", "create", "agent", "--allow", "docs.example.test", "--secrets", "B, A")
    assert b"network: allowlist docs.example.test; secrets: A B" in keyvm(laptop, "keys", "ls").stdout
    assert b"operator" in keyvm(laptop, "keys", "create", "a", "--host-folders", code=1).stderr

    laptop.env["KEYVM_API_KEY"] = made["secret"]
    keyvm(laptop, "ws", "open", "a", "--template", "minimal", "--file-first")
    assert b"key's network ceiling" in keyvm(laptop, "egress", "allow", "a", "b.example.test", code=1).stderr
    assert keyvm(laptop, "egress", "show", "a").stdout.decode().splitlines() == [
        "mode: allowlist",
        "allow: docs.example.test",
        "the project's ceiling: allowlist *.example.test",
    ]
    assert as_json(laptop, "projects", "ceiling", "--network", "internet")["egress_ceiling"] is None
