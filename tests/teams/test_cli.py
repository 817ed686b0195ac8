import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from client.support import as_json, examples, keyvm
from teams.people import PASSWORD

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
    member = owner.colleague().user["email"]
    keyvm(laptop, "members", "role", member.upper(), "Billing")
    assert sorted(one["role"] for one in as_json(laptop, "members", "ls")) == ["admin", "billing", "owner"]
    keyvm(laptop, "members", "rm", member)
    assert as_json(laptop, "audit")[0]["action"] == "remove_member"
    keyvm(laptop, "auth", "login", input=owner.json("POST", "/v1/auth/links")["url"].encode())
    assert as_json(laptop, "auth", "status")["user"] == owner.user
    assert b"unauthenticated" in keyvm(laptop, "auth", "reset", member, code=1).stderr
    assert not (tmp_path / "daemon.json").exists()
