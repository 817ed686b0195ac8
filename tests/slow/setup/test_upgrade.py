"""A workspace under a newer keyvm, whose agent has to be built."""

import shutil

from client.support import ROOT
from features.teams.asking import SITE, save_login, set_policy
from features.teams.people import running
from harness import Counter, refusal


def test_an_upgrade_brings_a_newer_agent_and_a_failed_one_changes_nothing(new_daemon, tmp_path):
    daemon = new_daemon()
    workspace = daemon.open()
    counter = Counter(workspace)
    shutil.copytree(ROOT / "src", tmp_path / "src")
    defaults = tmp_path / "src/keyvm/guest/defaults.py"
    original = defaults.read_text()

    def upgrade_with(source):
        defaults.write_text(source)
        daemon.kill()
        daemon.env["PYTHONPATH"] = str(tmp_path / "src")
        daemon.start()
        assert workspace.view()["upgrade_available"]
        return workspace.operate("/upgrade")

    assert upgrade_with(original + "raise SystemExit\n")["state"] == "failed"
    assert counter.next() == 1
    (daemon.home / "daemon.log").write_text("")
    assert upgrade_with(original + "_ENVIRONMENT['NEWER'] = 'yes'\n")["result"]["upgrade"] == "applied"
    assert workspace.sh("echo $NEWER; ls /tmp/counter.py") == "yes\n/tmp/counter.py"
    assert workspace.view()["upgrade_available"] is None


def test_an_agent_from_before_logins_is_sent_no_password(tmp_path):
    shutil.copytree(ROOT / "src", tmp_path / "src")
    with (tmp_path / "src/keyvm/protocol/__init__.py").open("a") as versions:
        print("AGENT_VERSION = 1", file=versions)
    with running(tmp_path / "home", PYTHONPATH=tmp_path / "src") as server:
        owner = server.sign_up()
        save_login(owner)
        set_policy(owner, default="autonomous")
        response = owner.key.open().request("POST", "/browser/fill", json={"site": SITE, "url": SITE})
        assert refusal(response)[2] == "host_feature_unavailable"
