"""One of everything that users store, written by a release's daemon and checked through today's.

The writers speak plain /v1, since today's client may send what an earlier daemon does not know.
"""

import base64
import uuid
from types import SimpleNamespace

from features.ports.visiting import serve_site, token_for, visitor
from features.teams.asking import SECRET, SITE, answer, ask, save_login, set_policy, state_of
from features.teams.people import PASSWORD, KeyHolder, Person, succeeded
from harness import HELD, Counter, Workspace, refusal
from terminals import Terminal

# The second step deletes files of the base and of the first step, so its layer has whiteouts.
STEPS = [
    "mkdir -p /opt/app/old; cd /opt/app; echo baked | tee note >old/file; ln note same",
    "rm -r /opt/app/old /usr/bin/factor",
]
_SHOW_TEMPLATE = "cat /opt/app/same; stat -c %h /opt/app/note; ls -A /opt/app; ! test -e /usr/bin/factor"
_TEMPLATE_SHOWN = ["baked", "2", "note", "same"]


def _own(daemon, kind):
    return succeeded(daemon.api.get("/v1/me"))["api_key"][f"{kind}_id"]


def finish_build(daemon, build):
    path = f"/v1/organizations/{_own(daemon, 'organization')}/template-builds/{build['id']}"
    while build["state"] not in ("published", "failed", "canceled"):
        build = succeeded(daemon.api.get(path, headers=HELD))
    assert build["state"] == "published", build
    return build


def build_template(daemon, scripts, slug="earlier", base="ground@1"):
    recipe = {
        "base": base,
        "build": {"steps": [{"name": f"step{at}", "run": script} for at, script in enumerate(scripts)]},
        "settings": {"services": {"clock": {"run": "echo $$ >/tmp/service; exec sleep 99999"}}},
    }
    path = f"/v1/organizations/{_own(daemon, 'organization')}/template-builds"
    queued = succeeded(daemon.api.post(path, json={"template_slug": slug, "recipe": recipe}))
    return finish_build(daemon, queued)


def find(daemon, key):
    """Unlike an open, this neither resumes the workspace nor makes a new one if it was lost."""
    (view,) = succeeded(daemon.api.get("/v1/workspaces", params={"key": key}))["data"]
    return Workspace(daemon, {"workspace": view})


def wake(daemon, key):
    workspace = find(daemon, key)
    resumed = workspace.resume()
    assert resumed is None or resumed["memory_restored"], resumed
    return workspace


def execute(tree, script):
    body = {"execution_id": uuid.uuid4().hex, "argv": ["bash", "-c", script]}
    execution = tree.json("POST", "/exec", json=body)
    assert execution["exit_code"] == 0, execution
    return base64.b64decode(execution["stdout"]).decode()


def _append_once(workspace):
    params = {"path": "log", "append": True}
    return workspace.json("PUT", "/files", params=params, content=b"x", headers={"Idempotency-Key": "once"})


def write_machine(daemon):
    """A workspace in the middle of its work, with a checkpoint."""
    succeeded(
        daemon.api.post(
            f"/v1/projects/{_own(daemon, 'project')}/secrets", json={"name": "EARLIER", "value": "sealed"}
        )
    )
    workspace = daemon.open("earlier/machine", secrets=["EARLIER"], labels={"team": "web"})
    counter = Counter(workspace)
    workspace.sh("echo old | tee file >/tmp/file; sudo install -m 600 -o 7 /dev/null /private")
    assert counter.next() == 1
    workspace.result("/snapshot", label="one")
    assert counter.next() == 2
    workspace.sh("echo new | tee file >/tmp/file; exec 3<>/tmp/held; rm /tmp/held; sleep 99999 >&3 2>&3 &")
    _append_once(workspace)
    serve_site(workspace)
    terminal = Terminal(workspace)
    terminal.type("kept=$((6 * 7)); echo set $kept\n")
    terminal.expect("set 42")
    return SimpleNamespace(
        counter=counter,
        terminal=terminal,
        ended=workspace.run("echo said earlier; exit 3").session_id,
        running=workspace.start("cat; echo done", stdin_open=True),
        token=token_for(workspace),
    )


def check_machine(workspace, written):
    """Check what an export has too. This ends with a rollback, and leaves the workspace running."""
    assert (written.counter.next(workspace), workspace.view()["labels"]) == (3, {"team": "web"})
    assert workspace.sh("cat file /tmp/file; stat -c '%u %a' /private") == "new\nnew\n7 600"
    ended = workspace.read_output(written.ended)
    assert (ended["stdout"]["data"], ended["session"]["exit_code"]) == (b"said earlier\n", 3)
    typed = {"data": base64.b64encode(b"typed\n").decode(), "offset": 0, "close": True}
    workspace.json("POST", f"/exec/{written.running}/stdin", json=typed)
    assert workspace.read_output(written.running, wait_ms=30_000)["stdout"]["data"] == b"typed\ndone\n"
    terminal = written.terminal.seen_through(workspace)
    terminal.type("echo still $kept\n")
    terminal.expect("still 42")
    _append_once(workspace)
    assert workspace.read("log") == b"x"

    assert workspace.result("/rollback", checkpoint="one")["memory_restored"]
    assert (written.counter.next(workspace), workspace.sh("cat file /tmp/file")) == (2, "old\nold")


def check_port_and_secret(workspace, written):
    assert workspace.sh("echo $EARLIER") == "sealed"
    (port,) = workspace.json("GET", "/ports")["ports"]
    with visitor() as browser:
        assert browser.get(port["url"], headers=written.token).is_success


def write_lodger(daemon):
    """A workspace of a template with a service. One of its processes has a volume's file open."""
    # Cached steps belong to their base, and a built-in one differs from release to release.
    build_template(daemon, ["true"], "ground", "minimal")
    build_template(daemon, STEPS)
    succeeded(
        daemon.api.post(f"/v1/projects/{_own(daemon, 'project')}/volumes/open", json={"name": "earlier"})
    )
    workspace = daemon.open("earlier/lodger", template="earlier", volumes={"/data": "earlier"})
    workspace.sh(
        "echo shared >/data/log; mkfifo /tmp/in; (read line </tmp/in; echo $line) >>/data/log 2>&1 &"
    )


def check_lodger(daemon):
    workspace = wake(daemon, "earlier/lodger")
    assert workspace.sh(f"kill -0 $(cat /tmp/service) && {_SHOW_TEMPLATE}", user="root").split() == (
        _TEMPLATE_SHOWN
    )
    deleting = workspace.request("DELETE", "/files", params={"path": "/data/", "recursive": True})
    assert refusal(deleting)[2] == "mount_point"
    (attachment,) = workspace.json("GET", "/volumes")["data"]
    detach = "DELETE", f"/volumes/{attachment['volume_id']}"
    assert refusal(workspace.request(*detach))[2] == "volume_busy"
    workspace.sh("echo more >/tmp/in; while pgrep -f '[r]ead line'; do sleep .1; done", timeout_ms=30_000)
    workspace.json(*detach)
    assert workspace.sh("ls /data") == ""

    newcomer = daemon.open(template="earlier", volumes={"/data": "earlier"})
    assert newcomer.sh(f"cat /data/log; {_SHOW_TEMPLATE}").split() == ["shared", "more", *_TEMPLATE_SHOWN]


def check_cached_steps(daemon):
    """The release's layers are applied in today's guest, and merged on the host with one of today's."""
    build = build_template(daemon, [*STEPS, f"({_SHOW_TEMPLATE}) >/seen"])
    assert [step["state"] for step in build["steps"]] == ["cached", "cached", "built"]
    assert daemon.open(template="earlier").sh(f"cat /seen; {_SHOW_TEMPLATE}").split() == _TEMPLATE_SHOWN * 2


def write_tree(daemon):
    tree = daemon.open("earlier/tree", mode="file_first")
    tree.write("src/note", b"first", create_parents=True, mode="600")
    execute(tree, r"echo second >src/note; ln -s src/note link; echo latin >$'caf\xe9'")


def check_tree(tree):
    assert (tree.view()["tree_revision"], tree.read("link")) == (2, b"second\n")
    assert execute(tree, r"stat -c %a src/note; cat $'caf\xe9'") == "600\nlatin\n"
    assert tree.read("caf\ufffdE9") == b"latin\n"
    tree.json("POST", "/revisions/restore", json={"revision": 1})
    assert tree.read("src/note") == b"first"


def write_team(server):
    """People with a key, a saved login, an agent account, rules and a request that waits."""
    owner = server.sign_up()
    set_policy(owner, default="ask", spend_limit_usd=20)
    owner.json("POST", "/v1/approval-rules", json={"tool": "publish", "pattern": "Publish the docs"})
    succeeded(answer(owner, ask(owner.key, summary="Deploy staging")["id"], "allow_always"))
    owner.json("POST", "/v1/agent-accounts", json={"label": "work", "variables": {"MODEL_KEY": "lent"}})
    return SimpleNamespace(
        owner=owner,
        member=owner.colleague(),
        invitation=owner.invite(),
        login=save_login(owner),
        waiting=ask(owner.key, summary="Deploy production"),
    )


def check_team(server, team):
    def sign_in(person):
        body = {"email": person.user["email"], "password": PASSWORD}
        return Person(
            server, succeeded(server.send("POST", "/v1/auth/login", json=body)) | {"first_key": None}
        )

    earlier_session = server.send("GET", "/v1/auth/session", team.owner.token)
    assert earlier_session.is_success, earlier_session.text
    owner, member = sign_in(team.owner), sign_in(team.member)
    server.sign_up(email=team.invitation["email"], invitation=team.invitation["token"])
    members = owner.json("GET", f"{owner.path}/members")["data"]
    assert sorted(one["role"] for one in members) == ["member", "member", "owner"]

    key = KeyHolder(server, {"secret": team.owner.key.secret, "api_key": team.owner.key.record})
    assert ask(key, summary="Deploy staging")["state"] == "allowed"
    assert ask(key, "publish", "Publish the docs of version 2")["state"] == "allowed"
    for unlike in ("Deploy elsewhere", "Deploy staging and production"):
        assert ask(key, summary=unlike)["state"] == "pending"
    assert owner.json("GET", "/v1/approval-policy")["spend_limit_usd"] == 20
    succeeded(answer(member, team.waiting["id"], "allow_once"))
    assert state_of(key, team.waiting) == "allowed"

    revealed = owner.json("POST", f"/v1/site-logins/{team.login['id']}/reveal")
    assert (team.login["site"], revealed["password"]) == (SITE, SECRET)
    assert key.open().sh("echo $MODEL_KEY") == "lent"
