from client.support import client_of, sh
from features.ports.visiting import visitor
from slow.cluster.earlier import PERSON


def test_a_single_hosts_home_arrives_whole(cluster):
    earlier, (first, _, third) = cluster.earlier, cluster.workers
    assert "Workspaces: 3. Volumes: 1." in cluster.migration.stdout
    counting = first.open("earlier/counting")
    assert counting.reply["operation"]["result"]["memory_restored"]
    assert (earlier.counter.next(counting), counting.sh("echo $EARLIER")) == (3, "sealed")
    with visitor() as browser:
        assert browser.get(counting.json("PUT", "/ports/8000")["url"], headers=earlier.token).is_success
    assert counting.result("/rollback", checkpoint="one")["memory_restored"]
    assert earlier.counter.next(counting) == 2
    with client_of(cluster.front) as client:
        assert sh(client.open("earlier/lodger"), "cat /etc/baked /data/note") == "baked\nshared"
        assert client.open("earlier/tree").files.read("note").data == b"in a tree"
        log = bytearray()
        client.templates.wait(earlier.build_id, log.extend)
        assert b"baked" in log
    assert third.open(template="earlier").sh("cat /etc/baked") == "baked"
    assert third.api.post("/v1/auth/login", json=PERSON).json()["session_token"]
    for key in ("earlier/counting", "earlier/lodger"):
        assert first.open(key).suspend(durable=True)["durable"]


def test_what_cannot_be_migrated_to_is_refused_and_nothing_changes(cluster, tmp_path):
    before, elsewhere = (
        cluster.postgres.query("SELECT * FROM cluster"),
        cluster.postgres.url.rpartition("/")[0],
    )
    cluster.postgres.query("CREATE DATABASE empty")
    cluster.postgres.query("CREATE DATABASE sorted TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en'")
    empty = {"KEYVM_DATABASE_URL": f"{elsewhere}/empty", "KEYVM_HOME": tmp_path / "new"}
    for env, said in (
        ({}, "cluster_exists"),
        ({"KEYVM_DATABASE_URL": f"{elsewhere}/sorted"}, "--locale=C"),
        ({"KEYVM_DATABASE_URL": "postgresql://keyvm:hunter2@127.0.0.1:1/x"}, "store_unavailable"),
        ({"KEYVM_DATABASE_URL": "hunter2"}, "is not like postgresql://"),
        ({"KEYVM_S3_URL": "bucket"}, "KEYVM_S3_URL"),
        (empty | {"AWS_SECRET_ACCESS_KEY": "hunter2"}, "bucket_denied"),
    ):
        refused = cluster.keyvm("cluster", "migrate", **env)
        assert (refused.returncode, said in refused.stderr, "hunter2" in refused.stderr) == (
            1,
            True,
            False,
        ), refused
    assert "no_cluster" in cluster.keyvm("cluster", "status", **empty).stderr
    assert cluster.postgres.query("SELECT * FROM cluster") == before

    made = cluster.keyvm("cluster", "migrate", **empty)
    assert "Workspaces: 0." in made.stdout, made
    assert {"api-key", "secrets.key"} <= {path.name for path in (tmp_path / "new").iterdir()}
    assert "No node takes machines" in cluster.keyvm("cluster", "status", **empty).stderr
