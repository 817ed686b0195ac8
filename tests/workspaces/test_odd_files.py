"""Bursts, builds and saved templates carry every kind of file exactly."""

import json
import shlex
import subprocess
from pathlib import Path

import pytest
from client.support import refused, sh
from resources.templates.recipes import build, states
from workspaces import odd_files

pytestmark = [pytest.mark.contract, pytest.mark.slow_when_emulated]
BURST = {"burst": "always", "burst_memory_mib": 1024}
PROGRAM = f"python3 -c {shlex.quote(Path(odd_files.__file__).read_text())}"

# It opens each file, and adds a line with the file's first name now and each time that it is told to.
WRITER = """
import mmap, os, sys
files = {name: open(name, 'a', buffering=1) for name in sys.argv[1:]}
with open('mapped', 'w+b', buffering=0) as file:
    file.write(b'......')
    mapped = mmap.mmap(file.fileno(), 6, trackfd=False)
for when in ('before', 'after', 'last'):
    for name, file in files.items():
        print(when, name, file=file)
    mapped.write(when[:2].encode())
    open(f'../{when}', 'w').close()
    open('../go').read()
"""


def start_writer(workspace, *names):
    sh(workspace, "mkdir -p files/folder/deep; mkfifo go")
    writer = shlex.join(["python3", "-c", WRITER, *names])
    sh(workspace, f"cd files; {writer} >/dev/null & until test -e ../before; do sleep .02; done")


def files_after_next_writes(workspace, when="after"):
    sh(workspace, f"echo >go; until test -e {when}; do sleep .02; done")
    return sh(workspace, "cd files; grep -r '' | sort -st: -k1,1").splitlines()


@pytest.fixture(autouse=True)
def _layers(needs):
    needs("layers")


def run(workspace, actions, **options):
    return json.loads(sh(workspace, f"{PROGRAM} {actions} show", user="root", **options))


def require_holes(daemon, workspace, runtime):
    """gVisor reports every file as full, so there the host is asked."""
    if runtime == "qemu":
        assert int(sh(workspace, f"stat -c %b {odd_files.ROOT}/sparse")) < 1000
    else:
        # A machine's disk is closed to its owner, except as root of a user namespace.
        paths = f"{{machines/*/disk/upper,images/v1/unpacked/*}}{odd_files.ROOT}/sparse"
        command = ["unshare", "-r", "bash", "-O", "nullglob", "-c", f"stat -c %b {paths}"]
        blocks = subprocess.check_output(command, cwd=daemon.folder_of(workspace.id).parents[1])
        assert max(map(int, blocks.split())) < 1000


def test_a_burst_leaves_what_its_command_left(daemon, client, runtime, key):
    workspace = client.open(key, template="minimal")
    made = run(workspace, "make", **BURST)
    assert run(workspace, "") == made
    assert (made["./x"]["time"], "./moved/pipe" in made) == (4_102_444_800_123_456_789, True)
    assert runtime != "qemu" or (made["./shared"]["xattrs"] and made["./null"])

    changed = run(workspace, "change", **BURST)
    assert run(workspace, "") == changed
    assert changed["./renamed/pipe"] == made["./moved/pipe"] | {"first name": "./renamed/pipe"}
    require_holes(daemon, workspace, runtime)


def test_a_process_goes_on_writing_to_the_log_that_a_burst_has_added_to(client, key):
    workspace = client.open(key, template="minimal")
    sh(workspace, "mkfifo go; (echo before; read <go; echo after) >>log 2>&1 & until test -s log; do :; done")
    sh(workspace, "echo burst >>log", **BURST)
    sh(workspace, "echo >go; while pgrep -f '[m]kfifo go'; do sleep .05; done")
    assert sh(workspace, "cat log").split() == ["before", "burst", "after"]


def test_a_process_goes_on_writing_to_the_files_that_a_burst_has_renamed(client, key):
    workspace = client.open(key, template="minimal")
    start_writer(workspace, "a", "b", "edited", "folder/deep/log", "gone", "linked", "rotated")
    script = """set -e; cd files; mv a swap; mv b a; mv swap b; sed -i s/before/sed/ edited
        mv folder moved; echo file >folder; rm gone; echo unrelated >heir; mv mapped remapped
        ln linked one; mv linked two; mv rotated rotated.1; echo burst >>rotated.1; echo new >rotated"""
    sh(workspace, script, **BURST)
    workspace.suspend()
    assert files_after_next_writes(workspace) == [
        *("a:before b", "a:after b", "b:before a", "b:after a", "edited:sed edited", "edited:after edited"),
        *("folder:file", "heir:unrelated"),
        *("moved/deep/log:before folder/deep/log", "moved/deep/log:after folder/deep/log"),
        *("one:before linked", "one:after linked", "remapped:beaf..", "rotated:new"),
        *("rotated.1:before rotated", "rotated.1:burst", "rotated.1:after rotated"),
        *("two:before linked", "two:after linked"),
    ]


@pytest.mark.heavy
def test_renamed_files_keep_their_writer_when_the_apply_has_to_be_repeated(client, key):
    workspace = client.open(key, template="minimal")
    start_writer(workspace, "a", "b", "folder/log")
    sh(workspace, "mkdir files/full; sudo mount -t tmpfs -o size=1M tmpfs files/full")
    script = """set -e; cd files; mv a swap; mv b a; mv swap b; mv folder e
        head -c 2M /dev/urandom >full/large"""
    with refused("disk_full"):
        sh(workspace, script, session_id="once", **BURST)
    sh(workspace, "sudo umount files/full")
    files_after_next_writes(workspace)
    sh(workspace, script, session_id="once", **BURST)
    sh(workspace, "rm files/full/large")
    assert files_after_next_writes(workspace, "last") == [
        *("a:before b", "a:after b", "a:last b", "b:before a", "b:after a", "b:last a"),
        *("e/log:before folder/log", "e/log:after folder/log", "e/log:last folder/log", "mapped:beafla"),
    ]


@pytest.mark.heavy
def test_a_log_with_hard_links_stays_the_writers_through_a_burst(client, key):
    workspace = client.open(key, template="minimal")
    sh(workspace, "mkfifo go; (echo before; read <go; echo after) >>log 2>&1 & until test -s log; do :; done")
    sh(workspace, "ln log kept; ln log split")
    sh(workspace, "echo burst >>kept; ln log added; echo own >new; mv new split", **BURST)
    sh(workspace, "echo >go; while pgrep -f '[m]kfifo go'; do sleep .05; done")
    assert sh(workspace, "cat added kept log split").split() == ["before", "burst", "after"] * 3 + ["own"]


@pytest.mark.heavy
def test_a_template_from_a_named_checkpoint_has_its_pipes(client, key, name):
    workspace = client.open(key, template="minimal")
    sh(workspace, "mkfifo -m 640 early")
    workspace.checkpoint("then")
    sh(workspace, "rm early; mkfifo late")
    client.templates.wait(workspace.save_as_template(name, publish=True, checkpoint="then").id)
    assert sh(client.open(f"{key}/copy", template=name), "stat -c '%n %F %a' *").strip() == "early fifo 640"


@pytest.mark.heavy
def test_a_saved_template_has_the_files_of_its_workspace(daemon, client, runtime, key, name):
    workspace = client.open(key, template="minimal")
    made = run(workspace, "make")
    client.templates.wait(workspace.save_as_template(name, publish=True).id)
    copy = client.open(f"{key}/copy", template=name)
    assert run(copy, "") == made
    require_holes(daemon, copy, runtime)


@pytest.mark.heavy
def test_a_build_keeps_what_its_steps_left_also_when_they_are_cached(daemon, client, runtime, key, name):
    build(client, name, f"{PROGRAM} make show >/made")
    first = client.open(key, template=name)
    assert run(first, "") == json.loads(first.files.read("/made").data)

    again = build(
        client, name, f"{PROGRAM} make show >/made", f"{PROGRAM} show >/seen; {PROGRAM} change show >/changed"
    )
    assert states(again) == ["cached", "built"]
    second = client.open(f"{key}/2", template=name)
    assert second.files.read("/seen").data == second.files.read("/made").data
    assert run(second, "") == json.loads(second.files.read("/changed").data)
    require_holes(daemon, second, runtime)


@pytest.mark.heavy
def test_an_immutable_path_keeps_times_links_and_holes(client, needs, key, name):
    needs("volumes")
    build(client, name, f"{PROGRAM} make show >/made", immutable=[odd_files.ROOT])
    workspace = client.open(key, template=name)
    made = json.loads(workspace.files.read("/made").data)
    found = run(workspace, "")
    assert set(made) - set(found) <= {"./moved/pipe", "./null"}
    for field in ("time", "first name", "content"):
        assert {path: one.get(field) for path, one in found.items()} == {
            path: made[path].get(field) for path in found
        }
