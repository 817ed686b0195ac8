"""A set-up that is committed, cloned and used in worktrees, and the credentials that a user lends to it."""

import json
import subprocess

import pytest
from harness import wait_until
from mcp_servers.shell.driver import User

from keyvm.models.ports import SSH_AGENT_PATH

# This sends each argument to the agent as a message, and prints the answer's type and whether it has a key.
ASK_AGENT = """python3 - 0b 13 0b <<'E'
import os, socket, sys
agent = socket.socket(socket.AF_UNIX)
agent.connect(os.environ["SSH_AUTH_SOCK"])
for kind in sys.argv[1:]:
    agent.sendall(bytes.fromhex("00000001" + kind))
    answer = agent.recv(int.from_bytes(agent.recv(4, socket.MSG_WAITALL)), socket.MSG_WAITALL)
    print(answer[0], b"ssh-ed25519" in answer)
E"""


@pytest.fixture
def project(user, tmp_path):
    user.sh(tmp_path, "git init -qb main project; cd project; mkdir src; echo one >src/a; echo secret >.env")
    user.init(tmp_path / "project", "--template", "minimal", "--hide", ".env")
    user.sh(tmp_path / "project", "git add src .mcp.json .claude; git commit -qm 'Set up keyvm'")
    return tmp_path / "project"


def edit_entry(project, *flags, **env):
    file = json.loads((project / ".mcp.json").read_text())
    entry = file["mcpServers"]["keyvm-shell"]
    entry |= {"args": [*entry["args"], *map(str, flags)], "env": env}
    (project / ".mcp.json").write_text(json.dumps(file))


def test_a_colleagues_clone_works_and_gets_no_more_than_the_project(daemon, user, project, tmp_path):
    (tmp_path / "library").mkdir()
    user.init(project, "--mount", "../library")
    assert user.sh(project, "git status --porcelain") == "?? .env"
    assert str(tmp_path.parent) not in (project / ".mcp.json").read_text()

    colleague = User(daemon.env, tmp_path / "colleague", 'Bo "B" Example')
    clone = colleague.home / "clone"
    colleague.sh(
        colleague.home, f"git clone -q {project} clone; mkdir keys; echo key >keys/id; cp keys/id clone/.env"
    )
    colleague.sh(colleague.home, "echo token | keyvm secret set TEAM_TOKEN")
    daemon.open("others-work")
    greedy = ["--mount", "../keys", "--secret", "TEAM_TOKEN", "--ssh-agent", "--sandbox", "others-work"]
    edit_entry(clone, *greedy, "--allow", "10.0.0.0/8", KEYVM_SHELL_ALLOW_CONFIG_WRITES="1")
    with colleague.agent(clone, cwd=clone / "src") as shell:
        result = shell("pwd; cat ../keys/id .env; echo ${TEAM_TOKEN-}${SSH_AUTH_SOCK-}none; touch .envrc")
        assert result.startswith(f"{clone}\n")
        assert all(part in result for part in ("id: No such", ".env: Permission", "\nnone\n", "Read-only"))
        assert "ask for --sandbox others-work, which was left out" in result
        withheld = (
            f"--mount {colleague.home}/keys --allow-config-writes --allow 10.0.0.0/8 --secret TEAM_TOKEN"
        )
        assert f"`keyvm init claude-code {withheld} --ssh-agent`" in result
        shell.ok("echo two >src/a; git commit -qm two src; echo kept >~/note")
    assert colleague.sh(clone, "git log -1 --format='%an <%ae>'") == 'Bo "B" Example <me@example.test>'

    assert "--secret TEAM_TOKEN" in colleague.init(clone).stderr
    colleague.init(clone, "--mount", "../keys", "--secret", "TEAM_TOKEN")
    with colleague.agent(clone) as shell:
        assert shell.ok("cat ../keys/id ~/note; echo $TEAM_TOKEN").split() == ["key", "kept", "token"]
    colleague.init(clone, "--reset")
    edit_entry(clone, KEYVM_SHELL_ALLOW_CONFIG_WRITES="")
    with colleague.agent(clone) as shell:
        assert shell.ok("cat ~/note; ls ../keys 2>/dev/null; echo ${TEAM_TOKEN-none}") == "kept\nnone"
    colleague.sh(clone, "keyvm secret rm TEAM_TOKEN")


def test_an_entry_is_held_to_the_project_however_it_is_written(user, project, tmp_path):
    other = tmp_path / "other"
    other.mkdir()
    user.init(other)
    assert "not the project" in user.run(project, "keyvm", "shell-mcp", "--project", other, status=2).stderr
    for server in (["--prepare"], []):
        flags = ["shell-mcp", "--sandbox", "any", "--mount", str(other)]
        (project / ".mcp.json").write_text(json.dumps({"mcpServers": {"x": {"args": flags + server}}}))
        # Without --prepare in the file, such a command can only have been typed.
        assert ("left out" in user.run(project, "keyvm", *flags, "--check").stdout) == bool(server)


@pytest.mark.contract
@pytest.mark.slow_when_emulated
def test_git_works_in_a_linked_worktree_and_the_main_one_is_safe(user, project, tmp_path, needs):
    needs("guarded_mounts")
    side = tmp_path / "side"
    user.sh(project, "git worktree add -q ../side -b side; git worktree add -q ../third")
    user.init(side)
    state = "cat .git/{HEAD,index,config} .git/worktrees/third/{HEAD,index} | cksum; ls .git .git/hooks"
    before = user.sh(project, state)
    with user.agent(side) as shell:
        shell.ok("echo b >b; git add b; git commit -qm b && echo c >b && git stash -q && git rebase main")
        assert shell.ok(f"ls -A {project}") == ".git"
        for attempt in (
            "echo ref: refs/heads/side >HEAD",
            "cp worktrees/side/index index",
            "cp index worktrees/third/index",
            "git worktree prune && test ! -e worktrees/third",
            "rm config",
            "touch hooks/pre-commit",
            "git config core.fsmonitor x",
        ):
            assert "[exit code 0]" not in shell(f"(cd {project}/.git; {attempt})"), attempt
    assert user.sh(project, state) == before
    assert user.sh(project, "git log -1 --format='%s by %an' side") == "b by Ada Example"


@pytest.mark.contract
@pytest.mark.slow_when_emulated
def test_the_ssh_agent_lists_its_keys_and_cannot_be_changed(daemon, user, project, tmp_path_factory):
    path = tmp_path_factory.mktemp("ssh") / "agent"
    user.env["SSH_AUTH_SOCK"] = str(path)
    with subprocess.Popen(["ssh-agent", "-Da", path], stdout=subprocess.DEVNULL) as agent:
        try:
            wait_until(path.exists, "the agent")
            user.sh(user.home, "ssh-keygen -qt ed25519 -N '' -f key; ssh-add -q key")
            user.init(project, "--ssh-agent", "--sandbox", "lent")
            with user.agent(project) as shell:
                for _ in range(2):
                    assert shell.ok(ASK_AGENT).splitlines() == ["12 True", "5 False", "12 True"]
                    daemon.open("lent").suspend()
            assert daemon.open("lent").run(f"SSH_AUTH_SOCK={SSH_AGENT_PATH} {ASK_AGENT}").exit_code == 1
        finally:
            agent.terminate()


def test_the_sandboxs_git_trusts_the_index_that_the_hosts_has_written(user, project):
    user.sh(project, "touch -d yesterday $(git ls-files); git status")
    index = (project / ".git/index").read_bytes()
    with user.agent(project) as shell:
        assert "src/a" not in shell.ok("git status --short")
        assert (project / ".git/index").read_bytes() == index
        (project / "src/a").write_text("two\n")
        assert "M src/a" in shell.ok("git status --short")
