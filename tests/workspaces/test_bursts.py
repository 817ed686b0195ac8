import pytest
from client.support import client_of, eventually, refused, sh
from harness import Counter, refusal

SIZE = {"burst": "always", "burst_memory_mib": 3072}
BEFORE = "mkdir -p a/deep c dir; echo 1 >a/x; echo 2 >c/x; touch a/deep/f file dir/f mode .wh.kept"
CHANGES = """mv a old; mv c a; rm file; mkdir file; rm -r dir; ln -s old dir
    chmod 600 mode; ln mode same; mkfifo pipe
    touch .wh.mode $'\\xff'; head -c 3M /dev/urandom >random; sudo touch /usr/local/roots"""
LISTING = """find . /usr/local/roots ! -type d -printf '%p %y %m %n %u %s %l\\n' -o -printf '%p %m\\n' |
    sort | md5sum
    cat a/x random | md5sum"""


@pytest.fixture(autouse=True)
def _layers(needs):
    needs("layers")


@pytest.mark.contract
@pytest.mark.slow_when_emulated
def test_the_sdk_runs_on_a_larger_copy_and_the_changes_come_back_exactly(sdk, daemon, key):
    workspace, raw = sdk.open(key, "minimal"), daemon.open(key)
    counter, name = Counter(raw), raw.sh(f"{BEFORE}; cat /etc/hostname")
    script = (
        f"set -e; {CHANGES}; {LISTING}; grep MemTotal /proc/meminfo >&2; sleep 999 >/dev/null 2>&1 & exit 4"
    )
    done = workspace.exec(script, session_id="heavy", **SIZE)
    assert (done.exit_code, done.burst.applied, done.burst.leftover_killed) == (4, True, 1)
    assert int(done.stderr.split()[1]) > 2500 << 10
    assert (raw.sh(LISTING), raw.sh("cat /etc/hostname"), counter.next()) == (done.stdout.strip(), name, 1)

    again = workspace.exec("touch twice", session_id="heavy", **SIZE)
    assert (again.stdout, again.burst.replayed, raw.run("ls twice").exit_code) == (done.stdout, True, 2)
    assert raw.read_output("heavy")["stdout"]["data"].decode() == done.stdout
    assert list(raw.folder.parent.iterdir()) == [raw.folder]


def test_refusals_change_nothing(daemon, tmp_path):
    workspace = daemon.open(mounts=[{"host_path": str(tmp_path), "guest_path": "/host"}])
    for fields, expected in (
        ({"burst": "auto"}, (422, "validation_failed", "burst_mode_not_supported")),
        ({"burst_vcpus": 1}, (422, "validation_failed", "burst_not_supported")),
        ({"burst": "always", "stdin": "eA=="}, (422, "validation_failed", "burst_not_supported")),
        ({"burst": "always"}, (409, "burst_unavailable", "shared_volumes")),
    ):
        assert (
            refusal(workspace.request("POST", "/exec", json=workspace.command("touch /host/x", **fields)))
            == expected
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.heavy
def test_an_apply_that_fails_is_finished_later_even_by_another_daemon(new_daemon):
    daemon = new_daemon(KEYVM_HOST_MEMORY_MIB=5120)
    with client_of(daemon) as client:
        workspace = client.open("a", template="minimal")
        sh(workspace, "mkdir /opt/z; mount -t tmpfs -o size=1M tmpfs /opt/z", user="root")
        script = "echo a >a; sudo dd if=/dev/urandom of=/opt/z/large bs=1M count=2; echo out"
        with refused("burst_size_exceeds_plan"):
            workspace.commands.run(script, burst="always", burst_memory_mib=4096)
        with refused("disk_full") as failed:
            workspace.commands.run(script, session_id="once", **SIZE)
        assert (failed.value.code, failed.value.details["pending_entries"] > 0) == (
            "burst_apply_failed",
            True,
        )
        with refused("apply_pending"):
            workspace.commands.run("true", **SIZE)
        client.prune(all=True)
        daemon.kill()
        daemon.start()
        sh(workspace, "umount /opt/z", user="root")
        done = workspace.commands.run(script, session_id="once", **SIZE)
        assert (done.stdout, done.session.burst.applied) == ("out\n", True)
        assert sh(workspace, "cat a; stat -c %s /opt/z/large") == f"a\n{2 << 20}"


def test_finishing_an_apply_keeps_what_was_written_since_it_failed(daemon, client, key):
    workspace = client.open(key, template="minimal")
    raw = daemon.open(key)
    sh(workspace, "mkdir /opt/z; mount -t tmpfs -o size=1M tmpfs /opt/z", user="root")
    # Folders are applied from the last name to the first, so the apply fails before it reaches these files.
    sh(workspace, "mkdir -p tree/deep gone mine; for f in edited same tree/deep/f log; do echo old >$f; done")
    sh(workspace, "touch mine/f; mkfifo /tmp/lines")
    raw.start("cat </tmp/lines >>log")
    raw.start("exec 3>/tmp/lines; sleep 999")
    eventually(lambda: raw.run("ls -l /proc/*/fd | grep -q user/log").exit_code == 0)
    script = """sudo dd if=/dev/urandom of=/opt/z/large bs=1M count=2; rm -r tree; mkdir made; mv log log.1
        for f in edited same new tree made/f gone/f log.1; do echo burst >>$f; done
        ln edited link; touch mine/f"""
    with refused("disk_full"):
        workspace.commands.run(script, session_id="once", burst="always", burst_memory_mib=512)
    assert sh(workspace, "cat same") == "old"
    sh(workspace, "for f in edited new tree/deep/f made /tmp/lines; do echo mine >>$f; done; rmdir gone")
    sh(workspace, "chmod 700 mine; sudo umount /opt/z")
    eventually(lambda: raw.run("grep -rq mine /var/lib/keyvm/renamed", user="root").exit_code == 0)

    done = workspace.commands.run(script, session_id="once", burst="always")
    conflicts = ["edited", "log.1", "made", "new", "tree"]
    assert done.session.burst.applied
    assert sorted(done.session.burst.conflict_paths) == [f"/home/user/{name}" for name in conflicts]
    assert "/home/user/edited" in done.notices[0]
    listing = (
        "for f in $(find * -type f | sort); do echo $f $(cat $f); done | sed -E 's/burst-[0-9a-f]{8}/B/'"
    )
    assert sh(workspace, listing).splitlines() == [
        *("edited old mine", "edited.B old burst", "gone/f burst", "link old burst"),
        *("log.1 old mine", "log.1.B old burst", "made mine", "made.B/f burst", "mine/f"),
        *("new mine", "new.B burst", "same old burst", "tree.B burst", "tree/deep/f old mine"),
    ]
    assert sh(workspace, "stat -c '%a %U' mine gone") == "700 user\n755 user"


def test_finishing_an_apply_keeps_disguised_rewrites_and_long_names_apart(client, key):
    workspace = client.open(key, template="minimal")
    long = ["n" * 240 + end for end in "ab"]
    sh(workspace, "mkdir /opt/z; mount -t tmpfs -o size=1M tmpfs /opt/z", user="root")
    sh(workspace, "mkdir doomed; for f in disguised doomed/f one; do echo old >$f; done; ln one two")
    script = f"""sudo dd if=/dev/urandom of=/opt/z/large bs=1M count=2; rm -r doomed
        for f in disguised doomed one {" ".join(long)}; do echo burst-${{f: -1}} >$f; done"""
    with refused("disk_full"):
        workspace.commands.run(script, session_id="once", burst="always", burst_memory_mib=512)
    sh(
        workspace,
        "for f in disguised doomed/f; do touch -r $f /tmp/t; echo new >$f; touch -r /tmp/t $f; done",
    )
    sh(workspace, f"echo mine | tee {' '.join(long)}; sudo umount /opt/z")

    done = workspace.commands.run(script, session_id="once", burst="always")
    assert sorted(done.session.burst.conflict_paths) == [
        f"/home/user/{name}" for name in ("disguised", "doomed", *long)
    ]
    assert sh(workspace, "cat disguised disguised.* doomed/f one two").split() == [
        *("new", "burst-d", "new", "burst-e", "burst-e")
    ]
    assert sh(workspace, "cat nnn* | sort").split() == ["burst-a", "burst-b", "mine", "mine"]


@pytest.mark.heavy
def test_the_workspace_is_read_only_meanwhile_and_unchanged_if_the_daemon_dies(new_daemon):
    daemon = new_daemon()
    workspace = daemon.open()
    counter = Counter(workspace)
    workspace.write("file", b"before")
    session = workspace.start("echo after >file; echo ready; sleep 999", **SIZE)
    while not workspace.read_output(session, wait_ms=200)["stdout"]["data"]:
        pass
    assert workspace.read("file") == b"before"
    assert refusal(workspace.request("PUT", "/files", params={"path": "x"})) == (
        409,
        "workspace_busy",
        "workspace_fenced",
    )
    assert refusal(workspace.request("POST", f"/exec/{session}/cancel")) == (
        409,
        "conflict",
        "burst_not_supported",
    )
    daemon.kill()
    daemon.start()
    assert workspace.json("GET", f"/exec/{session}")["burst"]["error"]["details"]["reason"] == "interrupted"
    assert (workspace.sh("cat file"), counter.next()) == ("before", 1)
    eventually(lambda: len(list((daemon.home / "machines").iterdir())) == 1)
    workspace.start("sleep 999", **SIZE)
    daemon.delete_workspaces()
