"""Ordinary work deletes files that servers hold, and a save must keep those servers."""

import json

import pytest
from harness import wait_until

REGISTRIES = {"mode": "registries"}


def deleted_files(workspace):
    listing = "ls -l /proc/[0-9]*/fd /proc/[0-9]*/exe; cat /proc/[0-9]*/maps"
    return workspace.run(f"({listing}) 2>/dev/null | grep ' (deleted)'", user="root").stdout


def each_saved_copy(workspace):
    """Yields the workspace after a suspend, a fork of it, and the workspace after a rollback."""
    workspace.result("/snapshot", label="held")
    assert not workspace.suspend()["cold_boot_reason"]
    assert workspace.resume()["memory_restored"]
    yield workspace
    yield workspace.fork()
    assert workspace.result("/rollback", checkpoint="held")["memory_restored"]
    yield workspace


@pytest.mark.timeout(3000)
@pytest.mark.parametrize("folder", ["/home/user/site", "/site"])
def test_vite_outlives_npm_ci(daemon, tmp_path, folder):
    mounts = [{"host_path": str(tmp_path), "guest_path": folder}] if folder == "/site" else []
    workspace = daemon.open(template="python-node-browser", egress=REGISTRIES, mounts=mounts)
    package = {"type": "module", "devDependencies": {"vite": "6"}}
    workspace.write(f"{folder}/package.json", json.dumps(package).encode(), create_parents=True)
    workspace.write(f"{folder}/index.html", b'<script type="module" src="/main.ts"></script>')
    workspace.write(f"{folder}/main.ts", b"export const first: number = 1")
    workspace.sh("npm install && (npx vite --port 5173 >/tmp/vite.log 2>&1 &)", cwd=folder)
    wait_until(lambda: "first = 1" in workspace.run("curl -s localhost:5173/main.ts").stdout, "Vite")
    workspace.sh("npm ci && rm /tmp/vite.log", cwd=folder)
    assert "esbuild (deleted)" in deleted_files(workspace)
    for number, copy in enumerate(each_saved_copy(workspace)):
        copy.write(f"{folder}/new{number}.ts", b"export const later: number = 2")
        assert "later = 2" in copy.sh(f"curl -sS localhost:5173/new{number}.ts")


@pytest.mark.timeout(3000)
def test_postgresql_outlives_a_rewritten_table(daemon):
    workspace = daemon.open(egress=REGISTRIES)
    workspace.sh("sudo apt-get update && sudo apt-get install -y --no-install-recommends postgresql")
    workspace.sh(
        """PATH+=:$(echo /usr/lib/postgresql/*/bin); initdb -A trust data
        pg_ctl -D data -l log -o '-k /tmp -p 5444' start; mkfifo ask
        (psql -h /tmp -p 5444 -Aqt postgres <>ask >answers 2>&1 &)
        echo 'create table t as select generate_series(1, 100000) n; select count(*) from t;' >ask"""
    )
    wait_until(lambda: workspace.read("answers") == b"100000\n", "the idle client")
    workspace.sh("psql -h /tmp -p 5444 postgres -c 'alter table t alter n type bigint' -c checkpoint")
    assert "/data/base/" in deleted_files(workspace)
    for number, copy in enumerate(each_saved_copy(workspace)):
        copy.sh(f"echo 'select max(n) + {number + 1} from t;' >ask")
        wait_until(lambda: copy.read("answers").endswith(b"10000%d\n" % (number + 1)), "an answer")  # noqa: B023
