"""`keyvm init`, and the examples that it makes."""

import json
import shlex
import subprocess
from pathlib import Path

import pytest
from client.support import KEYVM, ROOT, examples
from hypothesis import given
from hypothesis import strategies as st

from keyvm.mcp.shell.clients import jsonc
from keyvm.mcp.shell.clients.catalog import CLIENTS
from keyvm.mcp.shell.clients.edits import Put
from keyvm.mcp.shell.flags import Flags, check_flags

ENV = {"PATH": "/usr/bin:/bin"}
SETTINGS = """{
    // Keep me.
    "permissions": {"deny": ["WebFetch"], /* and me */},
}
"""


@pytest.fixture(autouse=True)
def own_home(tmp_path_factory, monkeypatch):
    monkeypatch.setitem(ENV, "HOME", str(tmp_path_factory.mktemp("user")))


def init(folder, *arguments, status=0):
    result = subprocess.run([*KEYVM, "init", *arguments], cwd=folder, env=ENV, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("client", CLIENTS)
def test_it_writes_the_example_and_then_nothing(client, tmp_path):
    assert "+++ b/" in init(tmp_path, client, "--command", "keyvm").stdout
    assert init(tmp_path, client).stdout == ""
    assert files(tmp_path) == files(ROOT / "examples" / client)


@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_comments_settings_and_line_ends_are_kept(tmp_path, start, newline):
    def saved(text):
        return (start + text.replace("\n", newline)).encode()

    for name, text in (
        (".claude/settings.json", SETTINGS),
        (".codex/config.toml", "# Mine.\n[features]\nx = 1\n"),
    ):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(saved(text))
    before = files(tmp_path)
    assert '+    "permissions"' in init(tmp_path, "claude-code", "--dry-run").stdout
    assert files(tmp_path) == before
    init(tmp_path, "claude-code")
    init(tmp_path, "codex")
    after = files(tmp_path)
    denied = '"WebFetch", "Bash", "PowerShell", "Monitor"'
    assert after[".claude/settings.json"] == saved(SETTINGS.replace('"WebFetch"', denied))
    assert after[".codex/config.toml"].startswith(saved("# Mine.\n[features]\nx = 1\nshell_tool = false\n"))


def test_a_broken_file_is_named_and_no_file_changes(tmp_path):
    (tmp_path / ".claude").mkdir()
    (tmp_path / ".claude/settings.json").write_text('{\n"a" 1}')
    before = files(tmp_path)
    assert "expected a colon at line 2" in init(tmp_path, "claude-code", status=1).stderr
    assert files(tmp_path) == before


values = st.recursive(
    st.none() | st.integers() | st.text(), lambda x: st.lists(x) | st.dictionaries(st.text(), x)
)


@given(st.dictionaries(st.text(), values, max_size=3), values, st.sampled_from([None, 2, "\t"]))
def test_an_edit_changes_only_its_key(document, value, indent):
    text = jsonc.apply(
        f"// top\n{json.dumps(document, indent=indent)} /* end */", Put(("new key", "a"), value)
    )
    assert jsonc.load(text) == document | {"new key": {"a": value}}
    assert (text[:7], text[-9:]) == ("// top\n", "/* end */")


@pytest.mark.heavy
def test_the_written_commands_work_and_the_sandbox_cannot_change_them(user, tmp_path):
    for client in CLIENTS:
        user.init(tmp_path, "--template", "minimal", client=client)
    written = files(tmp_path)
    with user.agent(tmp_path) as shell:
        for name in written:
            assert "Read-only" in shell(f"sudo tee -a {name}; sudo rm {name}")
    assert files(tmp_path) == written


def arguments(folder, name=".mcp.json"):
    """Returns the project's flags and the user's own."""
    words = json.loads((folder / name).read_text())["mcpServers"]["keyvm-shell"]["args"]
    own = [json.loads(file.read_text())["flags"] for file in Path(ENV["HOME"]).rglob("*.json")]
    both = words[words.index("shell-mcp") + 3 :], own[0] if own else []
    return tuple(" ".join(one).replace(str(folder), "P") for one in both)


def test_flags_add_up_and_only_a_flag_loosens(tmp_path):
    init(tmp_path, "claude-code", "--network", "none", "--hide", ".env", "--mount", ".", "--mount", "d:/d:ro")
    init(tmp_path, "claude-code", "--private", "node_modules", "--mount", "d:/d", "--hide", "./.env")
    strict = (
        "--mount . --hide .env --private node_modules --auto-private --network none",
        "--mount P --mount P/d:/d:ro --hide P/.env --network none",
    )
    assert arguments(tmp_path) == strict
    assert "no effect" in init(tmp_path, "claude-code", "--allow", "a.test", status=2).stderr
    # The project's clients share its sandbox, so they share the flags.
    init(tmp_path, "cursor")
    assert arguments(tmp_path, ".cursor/mcp.json") == strict
    init(tmp_path, "cursor", "--share", ".env", "--network", "registries", "--allow", "a.test")
    init(tmp_path, "cursor", "--allow", "b.test", "--mount", "d:/d:rw", "--memory", "4G", "--secret", "A")
    network = "--network registries --allow a.test --allow b.test"
    assert arguments(tmp_path) == (
        f"--mount . --private node_modules --auto-private --memory 4G {network}",
        f"--mount P --mount P/d:/d --share P/.env {network} --secret A",
    )
    init(tmp_path, "claude-code", "--reset")
    assert arguments(tmp_path, ".cursor/mcp.json") == ("--mount . --auto-private", "")


def test_a_repository_outside_the_mounts_is_pointed_out(tmp_path):
    main = tmp_path / "main"
    script = """git init -q main; cd main; mkdir part ../borrowed
        git -c user.name=a -c user.email=a@b.test commit -q --allow-empty -m one
        git worktree add -q ../side; cp ../side/.git ../borrowed"""
    subprocess.run(["bash", "-ec", script], cwd=tmp_path, check=True)
    assert "git will not work" not in init(tmp_path / "side", "codex").stderr
    assert f"set up {main} instead" in init(main / "part", "codex").stderr
    # The repository does not know this folder, whose `.git` file could have come in a download.
    assert f"again with --mount {main}." in init(tmp_path / "borrowed", "codex").stderr
    assert "git will not work" not in init(tmp_path / "borrowed", "codex", "--mount", main).stderr


def test_files_that_name_this_computer_stay_out_of_git(tmp_path):
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    assert "work only on this computer" in init(tmp_path, "claude-code").stderr
    assert subprocess.check_output(["git", "status", "--porcelain"], cwd=tmp_path) == b""
    assert "all of your files" in init(ENV["HOME"], "claude-code", status=2).stderr


def test_the_files_of_the_first_release_are_brought_up_to_date(tmp_path):
    server = {"command": "keyvm", "args": ["shell-mcp", "--sandbox=old", "--mount", f"{tmp_path}:/workspace"]}
    hook = {"type": "command", "command": "keyvm shell-hook", "timeout": 30}
    for name, content in {
        ".vscode/mcp.json": {"servers": {"keyvm-shell": server}},
        ".github/hooks/keyvm-vscode.json": {"hooks": {"PreToolUse": [hook]}},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(json.dumps(content))
    assert "left out" not in init(tmp_path, "vscode").stderr
    written = {name: json.loads(content) for name, content in files(tmp_path).items()}
    assert written[".vscode/mcp.json"]["servers"]["keyvm-shell"]["args"] == [
        *("shell-mcp", "--project", "${workspaceFolder}", "--sandbox", "old"),
        *("--mount", ".:/workspace", "--auto-private"),
    ]
    hooks = written[".github/hooks/keyvm-vscode.json"]["hooks"]["PreToolUse"]
    assert [one["command"] for one in hooks] == ["keyvm shell-hook || exit 2"]


def test_platform_folders_are_found_whether_or_not_they_exist(tmp_path):
    names = """Cargo.toml web/package.json services/api/uv.lock env/pyvenv.cfg packages/a/package.json
        packages/b/package.json packages/b/node_modules/c/package-lock.json
        tests/fixture/package.json tests/fixture/node_modules/tracked.js"""
    for name in names.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    script = "git init -q && git add tests && git config core.fsmonitor 'touch ran'"
    subprocess.run(script, shell=True, cwd=tmp_path, check=True)
    (mount,) = check_flags(
        Flags("a", mount=[str(tmp_path)], auto_private=True, share=["node_modules"])
    ).mounts
    assert sorted(mount.private) == [
        ".venv", "env", "packages/b/node_modules", "services/api/.venv", "target", "web/node_modules",
    ]  # fmt: skip
    assert not (tmp_path / "ran").exists()


def test_platform_folders_of_tracked_packages_are_found_at_any_depth(tmp_path):
    script = """
        git init -q; mkdir -p a/b/c/d/e/f; cd a/b/c/d/e/f; mkdir py rust fixture linked
        touch py/uv.lock rust/Cargo.toml fixture/package.json linked/yarn.lock; git add .
        mkdir rust/target py/env; touch py/env/pyvenv.cfg; mv linked real; ln -s real linked
    """
    subprocess.run(["bash", "-ec", script], cwd=tmp_path, check=True)
    (mount,) = check_flags(Flags("a", mount=[str(tmp_path)], auto_private=True)).mounts
    deep = [f"a/b/c/d/e/f/{name}" for name in ("py/.venv", "py/env", "rust/target")]
    assert sorted(mount.private) == [".venv", *deep, "node_modules"]


@pytest.mark.contract
@pytest.mark.slow_when_emulated
def test_the_defaults_translate_nothing_and_spare_the_hosts_packages(user, tmp_path, needs):
    needs("guarded_mounts")
    script = "git init -q; echo 'WORKDIR /workspace' >Dockerfile; mkdir .venv; echo host >.venv/pyvenv.cfg"
    subprocess.run(script, shell=True, cwd=tmp_path, check=True)

    def started(*flags):
        user.init(tmp_path, "--template", "minimal", *flags)
        return user.agent(tmp_path)

    with started("--network", "none") as shell:
        assert shell.ok("cat Dockerfile; pwd") == f"WORKDIR /workspace\n{tmp_path}"
        shell.ok(f"echo {tmp_path}/a >said; cat >>said <<E\n{tmp_path}/b\nE")
        shell.ok(
            "rm -rf .venv node_modules && python3 -m venv --without-pip .venv && touch node_modules/x ~/kept"
        )
        assert "[" + str(tmp_path / ".envrc") + " is read-only" in shell("echo x >.envrc")
    assert (tmp_path / "said").read_text().split() == [f"{tmp_path}/a", f"{tmp_path}/b"]
    assert [*files(tmp_path / ".venv").items(), *files(tmp_path / "node_modules")] == [
        ("pyvenv.cfg", b"host\n")
    ]
    status = subprocess.check_output(["git", "status", "--porcelain"], cwd=tmp_path, text=True)
    assert status.split()[1::2] == [".claude/", ".mcp.json", ".venv/", "Dockerfile", "said"]

    (tmp_path / "Cargo.toml").touch()
    with started("--hide", "said") as shell:
        assert f"now has its own {tmp_path}/target" in shell("! cat said && ls ~/kept && touch target/x")
        assert "was denied" in shell("curl -s example.test")
    assert files(tmp_path / "target") == {}


QUESTIONS = [
    ({"hook_event_name": "PreToolUse", "tool_name": "Bash"}, "deny"),
    ({"tool_name": "run_in_terminal"}, "deny"),
    ({"toolName": "powershell"}, "deny"),
    ({"hook_event_name": "beforeShellExecution"}, "deny"),
    ({"tool_name": "read_file"}, "pass"),
    ({"tool_name": "keyvm-shell-shell"}, "pass"),
    ({"tool": "a form that is new"}, "refuse"),
    ([], "refuse"),
]


def vscode_hook(folder, *flags):
    init(folder, "vscode", *flags)
    return json.loads((folder / ".github/hooks/keyvm-vscode.json").read_text())["hooks"]["PreToolUse"][0]


def outcome(command, question):
    done = subprocess.run(command, input=json.dumps(question), capture_output=True, text=True)
    if done.returncode:
        return "refuse" if done.returncode == 2 and done.stderr else "the client goes ahead"
    return "deny" if '"deny"' in done.stdout else json.loads(done.stdout) or "pass"


def check_hook(tmp_path, shell, key):
    program = tmp_path / "it's $my\u2019 keyvm"
    program.write_text(f'#!/bin/sh\nexec {shlex.join(KEYVM)} "$@"')
    program.chmod(0o755)
    command = [*shell, vscode_hook(tmp_path, "--command", program)[key]]
    assert [outcome(command, question) for question, _ in QUESTIONS] == [wanted for _, wanted in QUESTIONS]
    program.write_text("#!/bin/sh\necho broken >&2; exit 1")
    assert outcome(command, {"tool_name": "Bash"}) == "refuse"
    program.unlink()
    assert outcome(command, {"tool_name": "Bash"}) == "refuse"


def test_the_hook_denies_the_hosts_shell_and_whatever_it_cannot_decide(tmp_path):
    check_hook(tmp_path, ["sh", "-c"], "command")


@pytest.mark.parametrize("page", ["shell.md", "setups.md"])
def test_the_manuals_commands_are_accepted(user, tmp_path, page):
    for folder in ("myproj", "shared-lib", "datasets"):
        (tmp_path / folder).mkdir()
    smallest = 'keyvm() { [ $1 = init ] || local -x KEYVM_SHELL_TEMPLATE=minimal; command keyvm "$@"; }'
    user.sh(tmp_path / "myproj", "\n".join([smallest, "GITHUB_TOKEN=token", *examples(page, "sh")]))
    assert "shell-mcp" in (tmp_path / "myproj/.mcp.json").read_text()
