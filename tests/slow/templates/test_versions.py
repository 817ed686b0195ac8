import os

from client.support import client_of, eventually, refused, sh
from resources.templates.recipes import build, states


def test_steps_are_cached_one_by_one_and_a_failure_leaves_earlier_versions_whole(client, daemon, key, name):
    first = "head -c8 /dev/urandom | od -An -tx8 >/opt/random; rm -r /usr/share/doc; ln /opt/random /opt/same"
    build(client, name, first, "echo 1 >/opt/second")
    one = client.open(f"{key}/1", template=name)
    with refused("exited") as failed:
        build(client, name, first, "echo why >&2; false; echo never")
    details = failed.value.details
    assert (details["step"], details["exit_code"], details["output_tail"]) == ("step1", 1, "why\n")
    assert states(client.templates.builds(name)[0]) == ["cached", "failed"]

    second = build(
        client, name, first, "test ! -e /usr/share/doc -a -s /opt/same; echo 2 >/opt/second", publish=False
    )
    assert (states(second), second.target_version) == (["cached", "built"], 2)
    assert client.open(f"{key}/still-1", template=name).view.template.version == 1
    with refused("version_not_found"):
        client.open(key, template=f"{name}@2")
    client.templates.publish(name, 2)
    two = client.open(f"{key}/2", template=name)
    assert sh(two, "cat /opt/random /opt/second; stat -c %h /opt/same").split() == [
        sh(one, "cat /opt/random"),
        "2",
        "2",
    ]
    assert (
        sh(
            client.open(f"{key}/pinned", template=f"{name}@1"),
            "cat /opt/second; ls -d /usr/share/do*c || true",
        )
        == "1"
    )
    with refused("template_in_use"):
        client.templates.delete(name, 1)
    assert len(list((daemon.home / "machines").iterdir())) == 4


def test_a_build_has_a_live_log_no_host_files_and_can_be_canceled(sdk, client, daemon, name):
    script = f"test ! -e {daemon.home}; echo started; sleep 999"
    running, queued = (
        client.templates.build(name, {"base": "minimal", "build": {"steps": [{"name": "a", "run": script}]}})
        for _ in range(2)
    )
    log = bytearray()
    while b"started" not in log:
        with refused("timeout"):
            client.templates.wait(running.id, log.extend, timeout=1)
    assert sdk.templates.builds.cancel(queued.id)["state"] == "canceled"
    assert client.templates.cancel(running.id).cancel_requested_at
    with refused("canceled"):
        client.templates.wait(running.id)
    assert not list((daemon.home / "machines").iterdir())
    with refused("template_not_found"):
        client.templates.get(name)


def test_a_build_goes_on_after_the_daemon_is_killed(new_daemon):
    daemon = new_daemon()
    with client_of(daemon) as client:
        steps = [{"name": "a", "run": "touch /opt/a"}, {"name": "b", "run": "sleep 3; touch /opt/b"}]
        queued = client.templates.build("web", {"base": "minimal", "build": {"steps": steps}}, publish=True)
        eventually(lambda: states(client.templates.builds("web")[0]) == ["built", "running"], seconds=120)
        daemon.kill()
        daemon.start()
        assert states(client.templates.wait(queued.id)) == ["cached", "built"]
        assert sh(client.open("a", template="web"), "ls /opt") == "a\nb"


def test_a_workspace_is_saved_as_a_template_and_built_upon(sdk, client, key, name):
    client.volumes.open(name)
    source = sdk.open(key, "minimal", volumes={"/data": name})
    source.exec(
        "echo mine >file; touch /tmp/scratch /data/shared; sudo rm /usr/bin/git; sleep 999 >/dev/null 2>&1 &"
    )
    saved = source.save_as_template(name, settings={"env": {"A": "1"}})
    source.exec("echo later >file")
    assert sdk.templates.builds.wait(saved.build_id)["state"] == "published"
    build(
        client, f"{name}-child", "echo $A$B >/opt/env", base=name, publish=False, settings={"env": {"B": 2}}
    )
    with sdk.templates.version_test_instances.create(f"{name}-child", 1) as trial:
        listing = trial.exec(
            "cat file /opt/env; stat -c %U file; ls /tmp/scratch /data/shared /usr/bin/git; sudo id -u"
        )
        assert (listing.stdout, trial.data["purpose"]) == ("mine\n12\nuser\n0\n", "template_test")
    assert source.exec("pgrep sleep").exit_code == 0
    eventually(lambda: not client.get(key).checkpoints())
    client.volumes.delete(name, force=True)


def test_immutable_paths_follow_the_newest_published_version(client, key, name):
    def tools(text):
        return f"mkdir -p /opt/tools; echo {text} | tee /opt/own >/opt/tools/version"

    with refused("immutable_path_missing"):
        build(client, name, immutable=["/opt/tools"])
    assert build(client, name, tools("one"), immutable=["/opt/tools"]).immutable_paths == ["/opt/tools"]
    workspace = client.open(key, template=name)
    pid = sh(workspace, "sleep 999 3</opt/tools/version >/dev/null 2>&1 & echo $!")
    with refused("read_only_path"):
        workspace.files.write("/opt/tools/version", "mine")
    assert (
        workspace.commands.run("mount -o remount,rw /opt/tools; touch /opt/tools/new", user="root").exit_code
        == 1
    )
    with refused("immutable_path_removed"):
        build(client, name, immutable=[])

    assert build(client, name, tools("two")).immutable_paths == ["/opt/tools"]
    assert sh(workspace, "cat /opt/tools/version") == "one"
    workspace.suspend()
    assert sh(workspace, f"cat /opt/tools/version /opt/own /proc/{pid}/fd/3").split() == ["two", "one", "one"]
    assert (workspace.refresh().template.version, workspace.view.template.immutable_version) == (1, 2)
    assert client.templates.get(name).open_version.immutable.bytes > 0
    workspace.suspend()
    assert sh(workspace, f"kill -0 {pid}; cp /opt/tools/version copied", burst="always") == ""
    tree = client.open(f"{key}/tree", template=f"{name}@1", mode="file_first")
    assert (sh(workspace, "cat copied"), tree.executions.run("cat /opt/tools/version").stdout) == (
        "two",
        b"two\n",
    )


def test_an_immutable_path_in_the_home_is_no_layout_for_a_tree(client, key, name):
    build(client, name, "mkdir /home/user/tools", immutable=["/home/user/tools"])
    with refused("layout_unsupported"):
        client.open(key, template=name, mode="file_first")


def test_prune_frees_what_is_unused_and_nothing_that_running_work_needs(new_daemon, tmp_path):
    daemon = new_daemon()
    (tmp_path / "upload").write_bytes(os.urandom(1 << 20))
    with client_of(daemon) as client:

        def blobs():
            return {one.kind: one for one in client.storage().used}["blobs"].count

        kept, gone = (client.open(one, template="minimal", mode="file_first") for one in ("kept", "gone"))
        for tree, own in ((kept, "a"), (gone, "b")):
            tree.files.write("shared", "both")
            tree.files.write("own", own)
        kept.files.remove("shared")
        gone.delete()
        checkpoint = client.open("machine", template="minimal").checkpoint("named").id
        files = [{"from": "upload", "to": "/opt/upload"}]
        steps = [{"name": "slow", "run": "sleep 4; cp /opt/upload /opt/copy"}]
        recipe = {"base": "minimal", "build": {"files": files, "steps": steps}}
        queued = client.templates.build("web", recipe, publish=True, within=tmp_path)
        while not client.templates.builds("web")[0].done:
            client.prune(all=True)
        client.templates.wait(queued.id)
        client.prune(all=True)
        user = client.open("user", template="web")
        client.prune(all=True)
        user.reset()
        sh(user, "cmp /opt/upload /opt/copy")
        kept.revisions.restore(2)
        assert (kept.executions.run("cat shared own").stdout, blobs()) == (b"botha", 7)

        user.delete()
        client.templates.delete("web")
        before = {one.kind: one.bytes for one in client.storage().reclaimable}
        assert client.prune(dry_run=True).removed
        removed = {one.kind: one.bytes for one in client.prune(all=True).removed}
        assert (removed["images"] > 100 << 20, removed["images"], blobs()) == (True, before["images"], 6)
        assert not [*daemon.home.glob("images/v1/**/layers-*/"), *daemon.home.glob("snapshots/v1/*/")]
        assert client.prune(all=True).removed == []
        client.get("machine").rollback(checkpoint)
