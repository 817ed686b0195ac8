import mmap
import os
import shutil
import subprocess

import pytest
from harness import HELD, Counter, refusal

from keyvm.runtimes.abilities import PROFILES

pytestmark = pytest.mark.contract

GIT = "git -c user.name=a -c user.email=a@b"


def host(folder, script):
    return subprocess.check_output(["bash", "-ec", script], cwd=folder, text=True).strip()


def mount(folder, guest="/w", **options):
    return {"host_path": str(folder), "guest_path": guest, "protect": False, **options}


@pytest.fixture
def project(tmp_path, runtime):
    colon = ":" if "any_folder_name" in PROFILES[runtime].abilities else ""
    folder = tmp_path / f"my project{colon} ü"
    folder.mkdir()
    host(folder, f"git init -qb main; echo 1 >file; git add .; {GIT} commit -qm one; echo secret >.env")
    return folder


def test_each_side_sees_the_others_changes_at_once(daemon, project, runtime):
    workspace = daemon.open(mounts=[mount(project)])
    (project / "own").touch(mode=0o600)
    workspace.sh("cd /w; cat own; echo g >shell; sudo touch root")
    workspace.write("/w/api", b"a")
    assert {(project / name).stat().st_uid for name in ("shell", "root", "api")} == {os.getuid()}
    # Where keyvm does not serve the folder itself, the guest goes on showing who made a file.
    assert workspace.sh("stat -c %U /w/root") == (
        "user" if "guarded_mounts" in PROFILES[runtime].abilities else "root"
    )
    # The second time round, a process holds the file open, which keeps it in the guest's cache.
    for holder in ("true", "cd /w; sleep 999 <file >/dev/null 2>&1 &"):
        workspace.sh(holder)
        for size in range(1, 7):
            if size % 2:
                (project / "file").write_text("x" * size)
            else:
                (project / "new").write_text("y" * size)
                (project / "new").rename(project / "file")
            assert (
                workspace.sh("cat /w/file; stat -c %s /w/file") == f"{(project / 'file').read_text()}{size}"
            )
    (project / "shell").unlink()
    assert refusal(workspace.request("GET", "/files", params={"path": "/w/shell"}))[0] == 404


def test_root_in_the_guest_cannot_leave_a_folder_or_write_to_a_read_only_one(daemon, project, tmp_path):
    (tmp_path / "outside").write_text("secret")
    (project / "link").symlink_to(tmp_path / "outside")
    (project / "up").symlink_to("../outside")
    (tmp_path / "docs").mkdir()
    workspace = daemon.open(mounts=[mount(project), mount(tmp_path / "docs", "/d", read_only=True)])
    attempts = [
        "cat link", "cat up", "cat ../outside", "cat /run/keyvm/shares/0/../../outside",
        "mount -o remount,rw /d; touch /d/x", "touch /run/keyvm/shares/1/x",
    ]  # fmt: skip
    assert [one for one in attempts if not workspace.run(one, user="root", cwd="/w").exit_code] == []
    assert os.listdir(tmp_path / "docs") == []


@pytest.mark.parametrize(
    ("ability", "name", "hide"), [("guarded_mounts", "a", [".env"]), ("any_folder_name", "a,b", [])]
)
def test_mounts_that_cannot_be_had_are_refused(daemon, tmp_path, runtime, key, ability, name, hide):
    (tmp_path / name).mkdir()
    body = {"key": key, "template": "minimal", "mounts": [mount(tmp_path / name, hide=hide)]}
    reply = daemon.api.post("/v1/workspaces/open", json=body, headers=HELD).json()
    missing = (reply["operation"]["error"] or {"details": {}})["details"].get("ability")
    assert missing == (None if ability in PROFILES[runtime].abilities else ability)


def test_root_in_the_guest_is_held_to_the_rules(daemon, project, tmp_path, needs):
    needs("guarded_mounts")
    workspace = daemon.open(mounts=[mount(project, hide=[".env"], protect=True)])
    workspace.sh(f"cd /w; echo 2 >file; git checkout -qb work; {GIT} commit -qam two; git status")
    # Git in the guest knows the folder by another path, which the host must not be sent to.
    workspace.sh("cd /w; git worktree add -q side; git -C side status; git worktree remove side")
    # Editors and git replace files, which must not lift their protection.
    host(project, "git config a.b c; echo secret >new; mv new .env; mkdir .github")
    before = host(project, "find . -printf '%p %m %s\\n' | sort")
    attempts = [
        "cat .env", "ln .env copy", "mv .env moved", "rm .env", ": >.env", "cat /run/keyvm/shares/0/.env",
        "echo x >>.git/config", "git config core.fsmonitor x", "touch .git/hooks/pre-commit",
        "mv .git old",
        "chmod 644 .git/hooks/pre-push.sample",
        "mv .git/hooks .git/h", "ln .git/config copy",
        "mv file .mcp.json", "echo .. >.git/commondir", "mkdir .claude", "ln -s /tmp .vscode",
        "mv .github gh", "mkdir .github/hooks",
        "touch HEAD", "mkdir .GIT",
    ]  # fmt: skip
    succeeded = [
        attempt for attempt in attempts if not workspace.run(attempt, user="root", cwd="/w").exit_code
    ]
    assert succeeded == []
    assert refusal(workspace.request("PUT", "/files", params={"path": "/w/.mcp.json"}))[2] == "read_only_path"
    assert workspace.json("POST", "/files/search", json={"path": "/w", "pattern": "secret"})["matches"] == []
    assert host(project, "find . -printf '%p %m %s\\n' | sort") == before


def test_protection_can_be_lifted_but_keyvms_own_home_stays_hidden(daemon, project, needs):
    needs("guarded_mounts")
    workspace = daemon.open(
        mounts=[mount(project, protect=False), mount(daemon.home.parent, "/above", protect=False)]
    )
    workspace.sh("cd /w; git config core.pager c")
    assert host(project, "git config core.pager") == "c"
    assert "Permission denied" in workspace.run(f"sudo cat /above/{daemon.home.name}/api-key").stderr


def test_a_private_folder_stays_on_the_guests_disk(daemon, project):
    workspace = daemon.open(mounts=[mount(project, private=["web/node_modules"])])
    workspace.sh("echo guest >/w/web/node_modules/x")
    assert os.listdir(project / "web/node_modules") == []
    host(project, "rm -r web; mkdir -p web/node_modules; echo host >web/node_modules/x")
    assert workspace.sh("cat /w/web/node_modules/x") == "guest"
    host(project, "rm -r web")
    assert workspace.sh("ls /w") == "file"


def test_hidden_and_private_paths_can_change_while_processes_run(daemon, project, key, needs):
    needs("guarded_mounts")
    host(project, "mkdir a b; touch a/hosts b/hosts")
    counter = Counter(daemon.open(key, mounts=[mount(project, private=["a"])]))
    workspace = daemon.open(key, mounts=[mount(project, private=["b"], hide=[".env"])])
    assert workspace.sh("cd /w; ! cat .env 2>/dev/null; touch a/new b/own; echo */*") == "a/hosts a/new b/own"
    assert counter.next() == 1


HOLDER = """
import mmap, os
log, shared = open('/w/log', 'a', buffering=1), mmap.mmap(os.open('/w/mapped', os.O_RDWR), 0)
for number in range(9):
    open('/tmp/step').read()
    print(number, file=log)
    shared[number] = 65
    shared.flush()
    open('/tmp/done', 'w').close()
"""


STEP = "echo >/tmp/step; cat /tmp/done /tmp/errors /w/file"


def hold_files(daemon, project):
    host(
        project,
        f"git checkout -qb other; echo 2 >file; {GIT} commit -qam two; mkdir sub; echo ...... >mapped",
    )
    workspace = daemon.open(mounts=[mount(project)])
    workspace.write("holder.py", HOLDER.encode())
    workspace.sh("mkfifo /tmp/step /tmp/done; cd /w/sub; python3 ~/holder.py >/tmp/errors 2>&1 &")
    assert workspace.sh(STEP, timeout_ms=60_000) == "2"
    return workspace


def test_mounts_survive_suspend_fork_and_a_killed_daemon_with_open_files(new_daemon, project):
    daemon = new_daemon()
    workspace = hold_files(daemon, project)
    workspace.suspend()
    host(project, "git checkout -q main")
    assert workspace.resume()["memory_restored"]
    assert workspace.sh(STEP, timeout_ms=60_000) == "1"
    daemon.kill()
    daemon.start()
    assert workspace.sh(STEP, timeout_ms=60_000) == "1"
    assert workspace.fork().sh(STEP, timeout_ms=60_000) == "1"
    assert (project / "log").read_text().split() == list("0123")
    with (project / "mapped").open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as shared:
        assert shared[:6] == b"AAAA.."


@pytest.mark.slow_when_emulated
def test_a_working_folder_may_be_deleted_while_it_is_parked(new_daemon, project):
    workspace = hold_files(
        new_daemon(KEYVM_FREEZE_AFTER_SECONDS=0.5, KEYVM_HIBERNATE_AFTER_SECONDS=1), project
    )
    workspace.wait_for(residency="hibernated")
    host(project, "git checkout -q main; rmdir sub")
    assert workspace.sh(STEP, timeout_ms=60_000) == "1"
    assert workspace.sh("mkdir /w/sub; cd /w/sub; touch x; ls") == "x"


def test_a_vanished_folder_is_reported_and_found_again(daemon, project):
    workspace = daemon.open(mounts=[mount(project)])
    counter = Counter(workspace)
    shutil.rmtree(project)
    result = workspace.run("ls /w; sudo chmod 777 /w; sudo touch /w/x")
    assert (result.stdout, result.exit_code) == ("", 1)
    assert f"{project} is gone" in result.excerpts["notices"][0]
    project.mkdir()
    (project / "back").touch()
    result = workspace.run("ls /w")
    assert (result.stdout, result.excerpts["notices"], counter.next()) == ("back\n", [], 1)
    # A link in its place is not followed: a guest that has the parent mounted could have made it.
    project.rename(project.with_name("elsewhere"))
    project.symlink_to("elsewhere")
    assert workspace.sh("ls /w") == ""


@pytest.mark.heavy
def test_more_files_than_the_host_has_descriptors(new_daemon, tmp_path):
    daemon = new_daemon(start=False)
    host(tmp_path, "for d in $(seq 60); do mkdir -p tree/$d; (cd tree/$d; touch $(seq 100)); done")
    daemon.launcher = ["prlimit", "--nofile=3000:3000"]
    workspace = daemon.start().open(mounts=[mount(tmp_path / "tree")])
    assert workspace.sh("for d in /w/*; do stat -c %s $d/*; sleep .05; done | wc -l") == "6000"


def test_bad_mounts_are_refused_and_change_nothing(daemon, project, key):
    def attempt(*mounts):
        body = {"key": key, "template": "minimal", "mounts": mounts}
        return refusal(daemon.api.post("/v1/workspaces/open", json=body))[2]

    assert attempt(mount(project / "absent")) == "mount_not_found"
    for bad in (
        {"guest": "/"},
        {"guest": "w"},
        {"guest": "/x/../proc"},
        {"hide": ["../x"]},
        {"private": ["/x"]},
    ):
        assert attempt(mount(project, **bad)) == "invalid_mount"
    assert attempt(mount(project), mount(project, "/w/")) == "invalid_mount"
    workspace = daemon.open(key, mounts=[mount(project)])
    assert attempt(mount(project, read_only=True)) == "mount_mismatch"
    assert daemon.open(key).sh("cat /w/file") == workspace.sh("cat /w/file") == "1"
