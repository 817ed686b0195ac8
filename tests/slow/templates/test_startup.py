"""These templates change no file, so they are quick to build."""

import pytest
from client.support import client_of, eventually, kill_machine, refused, sh
from resources.templates.recipes import build

SERVER = {"run": "exec python3 -m http.server 8000", "ready": {"port": 8000}}
LOGGING = [{"name": when, "when": when, "run": f"echo {when} >>log"} for when in ("create", "boot", "resume")]
MODEL = {
    "run": "head -c8 /dev/urandom | od -An -tx8 >/tmp/loaded; echo $NAME >/tmp/at-start; exec sleep 9999",
    "user": "user",
    "ready": {"command": "test -e /tmp/at-start"},
    "initialized_cpu": {
        "compatibility": "cpu-service-fresh-inputs-v1",
        "reset": "echo $SHARDFLUX_CLONE_ID $NAME >>/tmp/reset",
        "timeout_seconds": 30,
        "fresh_env_names": ["NAME"],
    },
}


def test_start_commands_run_when_they_should_and_services_are_kept_running(drowsy, key, name):
    with client_of(drowsy) as client:
        defaults = {"limits": {"memory_mib": 512}}
        build(client, name, settings={"start": LOGGING, "services": {"web": SERVER}, "defaults": defaults})
        workspace = client.open(key, template=name)
        assert (workspace.view.startup.state, workspace.view.caps.memory_mib) == ("ready", 512)
        pid = sh(workspace, "curl -fs localhost:8000 >/dev/null; pgrep -f http.serve[r]")
        assert "GET /" in workspace.commands.read("service-web").stderr.data.decode()
        sh(workspace, f"kill -9 {pid}; until curl -fs localhost:8000; do sleep .2; done", timeout=60)
        eventually(lambda: workspace.refresh().residency == "hibernated")
        assert sh(workspace, "cat log").split() == ["create", "boot"]
        workspace.suspend()
        workspace.resume()
        sh(workspace, "sync")
        workspace.set_idle_policy("never")
        kill_machine(drowsy, workspace.id)
        assert sh(workspace, "curl -fs localhost:8000/log").split() == ["create", "boot", "resume", "boot"]
        workspace.reset()
        assert sh(workspace, "curl -fs localhost:8000/log").split() == ["create", "boot"]


def test_a_failure_is_named_and_the_next_open_repeats_only_that_step(client, key, name):
    start = [LOGGING[0], {"name": "needs", "run": "echo looking; cat file"}, LOGGING[1]]
    services = {
        "web": {
            "run": "cat other; exec sleep 999",
            "ready": {"command": "test -e ready", "timeout_seconds": 2},
        }
    }
    build(client, name, settings={"start": start, "services": services})

    def startup():
        found = client.open(key, template=name).view.startup
        return found.state, found.step or found.service, found.exit_code, found.reason, found.output_tail

    assert startup() == ("failed", "needs", 1, "exited", "looking\ncat: file: No such file or directory\n")
    workspace = client.get(key)
    sh(workspace, "touch file")
    assert startup() == ("failed", "web", 1, "exited", "cat: other: No such file or directory\n")
    sh(workspace, "echo up >other")
    assert startup() == ("failed", "web", None, "not_ready", "up\n")
    sh(workspace, "touch ready")
    assert (startup()[0], sh(workspace, "cat log")) == ("ready", "create\nboot")


def test_a_slow_start_command_can_be_interrupted_and_never_runs_twice(client, key, name):
    build(
        client,
        name,
        settings={"start": [{"name": "slow", "run": "echo x >>log; until test -e go; do sleep .1; done"}]},
    )
    workspace = client.open(key, template=name, wait=False)
    eventually(lambda: workspace.commands.run("test -e log").exit_code == 0)
    workspace.suspend()
    eventually(lambda: workspace.refresh().startup.state == "pending")
    workspace.resume(wait=False)
    sh(workspace, "touch go")
    assert (client.open(key).view.startup.state, sh(workspace, "cat log")) == ("ready", "x")


def test_inputs_and_secrets_are_checked_before_anything_is_made(client, key, name):
    secret = name.upper()
    inputs = {
        "TEAM": {"required": True},
        "SIZE": {"default": "s"},
        secret: {"kind": "secret", "required": True},
    }
    defaults = {"lifetime": "session", "idle_timeout_seconds": 99}
    build(client, name, settings={"inputs": inputs, "env": {"MODE": "x"}, "defaults": defaults})
    for given, reason in (
        ({}, "input_required"),
        ({"TEAM": "a"}, "input_required"),
        ({"TEAM": "a", "OTHER": "b"}, "input_unknown"),
        ({"TEAM": "a\nb"}, "input_invalid"),
        ({"TEAM": "a", secret: "b"}, "input_invalid"),
    ):
        with refused(reason):
            client.open(key, template=name, inputs=given)
    assert not client.list_workspaces(key=key, lifetime="any").data
    client.secrets.set(secret, "hidden")
    workspace = client.open(key, template=name, inputs={"TEAM": "$(a)"})
    assert (workspace.view.lifetime, workspace.view.idle_timeout_seconds) == ("session", 99)
    assert sh(workspace, f'echo "$TEAM" $SIZE $MODE ${secret}') == "$(a) s x hidden"
    client.open(key, inputs={"TEAM": "b", "SIZE": "l"})
    assert sh(workspace, "echo $TEAM $SIZE") == "b l"


@pytest.mark.parametrize("other_inputs", [{}, {"MODEL": {"default": "large"}}], ids=["captured", "ordinary"])
def test_an_initialized_service_is_in_the_snapshot_unless_it_could_depend_on_an_input(
    client, key, name, other_inputs
):
    build(client, name, settings={"services": {"model": MODEL}, "inputs": {"NAME": {}} | other_inputs})
    first, second = (client.open(f"{key}/{one}", template=name, inputs={"NAME": one}) for one in "ab")
    assert (sh(first, "cat /tmp/loaded") == sh(second, "cat /tmp/loaded")) == (not other_inputs)
    assert sh(second, "pgrep -x sleep >/dev/null; cat /tmp/at-start") == ("b" if other_inputs else "")
    assert sh(client.open(second.key), "cat /tmp/reset") == f"{second.id} b"


def test_a_service_that_cannot_initialize_fails_the_build(client, name):
    with refused("exited") as failed:
        build(
            client,
            name,
            settings={
                "services": {"model": MODEL | {"run": "echo no model; exit 3"}},
                "inputs": {"NAME": {}},
            },
        )
    assert {
        "service": "model",
        "exit_code": 3,
        "output_tail": "no model\n",
    }.items() <= failed.value.details.items()
