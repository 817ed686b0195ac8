import contextlib
import json
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import httpx
import msgpack
import pytest
import trustme
from client.support import client_of, refused, sh
from clusters.cluster import PORTS_PORT
from features.ports.visiting import serve_site, token_for
from features.teams.people import hosted
from harness import refusal, wait_until
from resources.templates.recipes import build
from slow.cluster.earlier import PERSON


def test_a_port_request_to_any_node_wakes_the_workspace_and_is_answered(cluster):
    workspace = cluster.workers[0].open()
    headers = {"Host": httpx.URL(serve_site(workspace)["url"]).host} | token_for(workspace)

    def visit(node):
        return httpx.get(
            f"http://{node.host.address}:{PORTS_PORT}/page", headers=headers, trust_env=False, timeout=120
        )

    for node in cluster.nodes:
        workspace.suspend()
        assert "From the workspace" in visit(node).text
    workspace.request("DELETE", "/ports/8000").raise_for_status()
    assert {visit(node).status_code for node in cluster.nodes} == {401}


def test_nodes_talk_only_to_holders_of_the_clusters_key(cluster):
    address, asked = (
        (cluster.workers[0].host.address, 7420),
        msgpack.packb({"format": 1, "kind": "glance", "ids": []}),
    )
    anonymous, stranger = (ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) for _ in range(2))
    trustme.CA().issue_cert("node.keyvm.invalid").configure_cert(stranger)
    for tls in (None, anonymous, stranger):
        answer = b""
        with (
            socket.create_connection(address, timeout=30) as plain,
            contextlib.suppress(ssl.SSLError, ConnectionError),
        ):
            if tls:
                tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
            with tls.wrap_socket(plain) if tls else plain as connection:
                assert not tls or connection.version() == "TLSv1.3"
                connection.sendall(asked)
                answer = connection.recv(1)
        assert answer != msgpack.packb({})


def test_a_node_needs_the_clusters_key_and_a_home_of_its_own(cluster, tmp_path):
    (tmp_path / "key").write_text("v1:" + "ab" * 32)
    env = {
        "KEYVM_SECRETS_KEY_FILE": tmp_path / "key",
        "KEYVM_NODE_ADDRESS": "127.0.0.1:7421",
        "KEYVM_PORTS_LISTEN": "",
    }
    ended = cluster.keyvm("cluster", "node", KEYVM_HOME=tmp_path / "home", **env)
    assert (ended.returncode, "KEYVM_SECRETS_KEY_FILE" in ended.stderr) == (1, True), ended
    assert "its own KEYVM_HOME" in cluster.keyvm("cluster", "node", **env).stderr
    cluster.front.kill()
    assert (
        "belongs to a cluster's node" in cluster.keyvm("serve", KEYVM_HOME=cluster.front.home, **env).stderr
    )


def test_a_key_works_on_every_node_as_soon_as_it_is_made_and_on_none_once_it_is_revoked(cluster):
    first, second, third = cluster.workers
    session = {
        "Authorization": "Bearer " + first.api.post("/v1/auth/login", json=PERSON).json()["session_token"]
    }
    organization = second.api.get("/v1/organizations", headers=session).json()["data"][0]["id"]
    project = third.api.get(f"/v1/organizations/{organization}/projects", headers=session).json()["data"][0][
        "id"
    ]
    body, keys = {"name": "new", "tool_permissions": ["exec"]}, f"/v1/projects/{project}/api-keys"
    made = cluster.front.api.post(keys, json=body, headers=session).json()

    def answers():
        return {
            node.api.get("/v1/workspaces", headers={"Authorization": f"Bearer {made['secret']}"}).status_code
            for node in cluster.nodes
        }

    assert answers() == {200}
    third.api.delete(f"{keys}/{made['api_key']['id']}", headers=session).raise_for_status()
    assert answers() == {401}


def test_the_hosted_endpoint_of_one_node_works_in_anothers_workspace(cluster):
    workspace = cluster.workers[0].open()
    workspace.sh("echo there >note")
    with hosted(cluster.workers[1], cluster.front.api_key) as driver:
        assert driver.call("exec", workspace_key=workspace.key, command="cat note")["stdout"] == "there\n"


def test_templates_trees_and_volumes_work_from_every_node(cluster, name):
    with client_of(cluster.front) as client:
        build(client, name, "echo baked >/etc/baked")
        client.volumes.open(name)
        tree = client.open(f"{name}/tree", template=name, mode="file_first")
        for count, node in enumerate(cluster.workers, 1):
            cluster.leave_open(node)
            wait_until(lambda node=node: cluster.node_of(tree.id) in (None, node), "the tree to move")
            assert tree.executions.run("cat /etc/baked >>seen; wc -l <seen").stdout.strip() == b"%d" % count
            assert cluster.node_of(tree.id) is node
            lodger = client.open(f"{name}/{count}", template=name, volumes={"/data": name})
            assert sh(lodger, "cat /etc/baked >>/data/seen; wc -l </data/seen") == str(count)
            assert cluster.node_of(lodger.id) is node
            lodger.suspend()
        client.volumes.delete(name, force=True)
    wait_until(
        lambda: len({key.split("/")[1] for key in cluster.s3.keys("volumes")}) == 1, "only the earlier volume"
    )


def test_users_of_a_volume_meet_on_its_node_and_outlive_it(cluster, name):
    first, second, _ = cluster.workers
    with client_of(cluster.front) as client:
        client.volumes.open(name)
        small = {"volumes": {"/data": name}, "caps": {"memory_mib": 1024}}
        writer, reader = (cluster.front.reach(node.open(**small)) for node in (first, second))
        writer.sh("echo durable >/data/note")
        assert (reader.sh("cat /data/note"), cluster.node_of(reader.id)) == ("durable", first)
        assert writer.suspend(durable=True)["durable"]
        reader.sh("echo later >>/data/note")
        first.cut_power()
        writer.resume()
        result = writer.run("cat /data/note")
        assert (result.stdout, f"The host of the volume {name} failed" in str(result.excerpts)) == (
            "durable\n",
            True,
        )
        client.volumes.delete(name, force=True)


def test_a_deleted_secret_or_volume_leaves_workspaces_on_every_node(cluster, name):
    secret = name.upper()
    with client_of(cluster.front) as client:
        client.secrets.set(secret, "first")
        client.volumes.open(name)
        holders = [node.open(secrets=[secret]) for node in cluster.workers[1:]]
        lodger = cluster.workers[2].open(volumes={"/data": name}, caps={"memory_mib": 1024})
        assert [one.sh(f"echo ${secret}") for one in holders] == ["first"] * 2
        holders[0].suspend()
        client.secrets.delete(secret)
        client.secrets.set(secret, "another's")
        holders[0].resume()
        assert [one.sh(f"echo ${secret}") for one in holders] == [""] * 2
        with refused("volume_in_use"):
            client.volumes.delete(name)
        client.volumes.delete(name, force=True)
        assert lodger.view()["volumes"] == []


def test_one_key_opened_on_every_node_at_once_is_one_workspace(cluster, key):
    with ThreadPoolExecutor() as pool:
        opened = list(pool.map(lambda node: node.open(key), cluster.nodes))
    assert (len({one.id for one in opened}), len(opened[0].pids)) == (1, 1)
    listed = cluster.front.api.get("/v1/workspaces", params={"key_prefix": key}).json()["data"]
    assert [one["residency"] in ("resident", "frozen") for one in listed] == [True]


@pytest.mark.parametrize("key", ["a\0b", "a\ud800b"])
def test_text_that_postgresql_cannot_hold_is_refused(cluster, key):
    body = json.dumps({"key": key, "template": "minimal"})
    response = cluster.front.api.post(
        "/v1/workspaces/open", content=body, headers={"Content-Type": "application/json"}
    )
    assert refusal(response)[0] == 422
