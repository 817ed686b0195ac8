import getpass
import os
import subprocess
import sys

import pytest
from harness import jails_using

from keyvm.runtimes.host.requirements import check_kvm, check_subordinate_ids, explain_blocked_namespaces

KEYVM = [sys.executable, "-m", "keyvm"]


def run(daemon, *arguments, **env):
    return subprocess.run(
        [*KEYVM, *arguments], env=daemon.env | env, capture_output=True, text=True, stdin=subprocess.DEVNULL
    )


def test_tests_run_as_an_ordinary_user():
    assert os.getuid() != 0


def test_doctor_says_how_machines_run(daemon, ws):
    result = run(daemon, "doctor")
    accelerator = daemon.api.get("/v1/daemon").json()["accelerator"]
    assert result.returncode == 0
    assert f"Runtime: {ws.view()['runtime']}, " in result.stdout
    assert accelerator.replace("tcg", "emulated") in result.stdout
    assert all(f"{limit} limit" in result.stdout for limit in ("CPU", "Memory", "Process", "Disk"))


@pytest.mark.parametrize(
    ("manager", "advice"),
    [
        ("apt-get", "apt-get install -y --no-install-recommends bubblewrap uidmap"),
        ("dnf", "dnf install -y bubblewrap shadow-utils"),
        ("pacman", "pacman -S --needed --noconfirm bubblewrap shadow"),
        ("unknown", "bubblewrap, newuidmap, util-linux. Install them with"),
    ],
)
def test_doctor_names_missing_packages_for_the_hosts_package_manager(daemon, tmp_path, manager, advice):
    (tmp_path / manager).touch(mode=0o755)
    result = run(daemon, "doctor", PATH=str(tmp_path))
    assert result.returncode == 1
    assert advice in result.stdout


def test_microsandbox_asks_for_nothing_on_the_host(daemon, tmp_path):
    result = run(daemon, "setup", "--host-only", PATH=str(tmp_path), KEYVM_RUNTIME="microsandbox")
    assert (result.returncode, result.stderr) == (0, "")


def test_uninstall_asks_first_and_removes_only_what_is_keyvms(new_daemon, tmp_path):
    daemon = new_daemon()
    daemon.open().sh("sudo install -d -o 7 -m 700 /secret; sudo touch /secret/file")
    daemon.kill()
    (daemon.home / "thesis.txt").write_text("mine")
    (photos := tmp_path / "not a cache/images").mkdir(parents=True)
    elsewhere = {"HOME": str(tmp_path), "KEYVM_CACHE": str(photos.parent)}
    refused = run(daemon, "uninstall", **elsewhere)
    assert (refused.returncode, "--yes" in refused.stderr, (daemon.home / "keyvm.db").exists()) == (
        1,
        True,
        True,
    )
    done = run(daemon, "uninstall", "--yes", **elsewhere)
    assert done.returncode == 0, done.stderr
    assert [path.name for path in daemon.home.iterdir()] == ["thesis.txt"]
    assert photos.exists()
    assert not jails_using(daemon.home)


def test_each_block_on_the_host_has_its_own_fix(tmp_path):
    (tmp_path / "kernel").mkdir()
    (tmp_path / "kernel/apparmor_restrict_unprivileged_userns").write_text("1\n")
    assert "apparmor_parser" in explain_blocked_namespaces("denied", tmp_path).fix
    (tmp_path / "kvm").touch(mode=0o000)
    assert "usermod -aG kvm" in check_kvm(tmp_path / "kvm").fix
    assert "There is no" in check_kvm(tmp_path / "absent").problem
    (tmp_path / "subuid").write_text("other:100000:65536\n\n")
    assert "--add-subuids 165536-231071" in check_subordinate_ids(getpass.getuser(), tmp_path).fix


def test_doctor_names_the_options_that_a_container_with_a_covered_proc_needs(tmp_path):
    container = ["bwrap", "--unshare-user", "--dev-bind", "/", "/", "--ro-bind", "/dev/null", "/proc/loadavg"]
    env = os.environ | {"KEYVM_HOME": str(tmp_path)}
    done = subprocess.run([*container, *KEYVM, "doctor"], env=env, capture_output=True, text=True)
    assert done.returncode == 1
    assert "Parts of /proc are covered" in done.stdout
    assert "systempaths=unconfined" in done.stdout
