"""Images through /v1, in real machines."""

import contextlib
import sqlite3

import pytest
from harness import HELD, refusal
from runtimes.images.building import Image, file, folder, layer, write_archive, write_layout
from runtimes.images.opening import failure_to_open, open_image
from runtimes.images.systems import bash_and_glibc, like_alpine

pytestmark = pytest.mark.contract


@pytest.mark.slow_when_emulated
def test_an_image_with_musl_keeps_its_layers_and_settings(daemon, debian, registry, key):
    lower = layer(*(file(f"data/{name}") for name in ("kept", "gone", "opaque/old")))
    upper = layer(
        file("data/.wh.gone"),
        file("data/opaque/new", mode=0o640, uid=60_000, gid=50),
        file("data/opaque/.wh..wh..opq"),
        folder("data/private", mode=0o700),
        file("data/private/secret"),
        file("opt/tool/bin/tool", b"#!/bin/bash\necho $GREETING", 0o755),
    )
    env = ["PATH=/opt/tool/bin:/bin", "GREETING=hello = world"]
    image = Image(like_alpine(debian), lower, upper, User="app", WorkingDir="/srv/app", Env=env)
    reference = registry.push("app:1", image)

    error = failure_to_open(daemon, key, f"{reference}0")
    assert (error["code"], error["message"]) == ("not_found", f"There is no image {reference}0.")
    ws = open_image(daemon, key, reference)
    assert ws.view()["image"] == reference
    assert "musl libc" in ws.run("/lib/ld-musl.so.1").stderr
    assert ws.sh("echo /data/* /data/opaque/*") == "/data/kept /data/opaque /data/private /data/opaque/new"
    assert ws.sh("stat -c '%u %g %a' /data/opaque/new") == "60000 50 640"
    assert ws.sh("tool") == "hello = world"
    assert ws.sh("id -u; id -G; echo $HOME; pwd").split("\n") == ["1234", "100 50", "/home/app", "/srv/app"]
    assert "Permission denied" in ws.run("cat /data/private/secret").stderr
    assert ws.sh("cat /data/private/secret; id -u", user="root") == "0"

    ws.sh("echo mine >note")
    ws.suspend()
    ws.resume()
    assert ws.fork().sh("cat note; tool; id -u").split("\n") == ["mine", "hello = world", "1234"]

    ws.sh("busybox mv /srv/app /srv/moved", user="root", cwd="/")
    ws.suspend()
    assert ws.resume()["memory_restored"]
    assert ws.sh("cat /srv/moved/note") == "mine"


@pytest.mark.slow_when_emulated
def test_bash_and_glibc_are_enough_and_bash_is_needed(daemon, debian, key, tmp_path):
    error = failure_to_open(daemon, key, write_layout(tmp_path / "layout", a=Image(layer(file("bin/sh")))))
    assert error["details"]["reason"] == "image_has_no_bash"
    assert "no bash" in error["message"]
    ws = open_image(daemon, key, write_archive(tmp_path / "app.tar", a=Image(bash_and_glibc(debian))))
    ws.write("/tmp/note", b"written")
    assert ws.sh('echo "$UID $PWD $(</tmp/note)" /usr/bin/*') == "0 / written /usr/bin/bash"


def test_only_the_operator_may_name_an_image_or_mount_a_folder(new_daemon, relay, key, tmp_path):
    daemon = new_daemon()
    daemon.kill()
    # No route makes a second key.
    with contextlib.closing(sqlite3.connect(daemon.home / "keyvm.db")) as store, store:
        store.execute("UPDATE api_keys SET is_operator = 0")
    daemon.start()
    for image in (f"oci:{tmp_path}", f"docker-archive:{tmp_path}/app.tar", f"{relay.host}/app"):
        response = daemon.api.post("/v1/workspaces/open", json={"key": key, "image": image}, headers=HELD)
        assert refusal(response)[:2] == (403, "forbidden")
    assert not relay.requests
    body = {"key": key, "mounts": [{"host_path": str(tmp_path), "guest_path": "/w"}]}
    assert refusal(daemon.api.post("/v1/workspaces/open", json=body))[:2] == (403, "forbidden")
