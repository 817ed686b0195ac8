"""`keyvm init`, and the examples that it makes."""

import json
import os
import subprocess

import pytest
from client.support import KEYVM, ROOT, examples
from hypothesis import given
from hypothesis import strategies as st
from mcp_server.driver import connect
from shell.driver import Shell

from keyvm.shell.clients import jsonc
from keyvm.shell.clients.catalog import CLIENTS
from keyvm.shell.clients.edits import Put

ENV = {name: value for name, value in os.environ.items() if not name.startswith("KEYVM_")}
SETTINGS = """{
    // Keep me.
    "permissions": {"deny": ["WebFetch"], /* and me */},
}
"""


def init(folder, *arguments, env=ENV, status=0):
    result = subprocess.run([*KEYVM, "init", *arguments], cwd=folder, env=env, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("client", CLIENTS)
def test_it_writes_the_example_and_then_nothing(client, tmp_path):
    flags = ["--sandbox", "myproj", "--mount", "/path/to/myproj:/workspace", "--command", "keyvm"]
    assert "+++ b/" in init(tmp_path, client, *flags).stdout
    assert init(tmp_path, client, "--command", "keyvm").stdout == ""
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
def test_the_written_commands_work_and_the_sandbox_cannot_change_them(daemon, tmp_path):
    for client in CLIENTS:
        init(tmp_path, client, env=daemon.env)
    written = files(tmp_path)
    entry = json.loads(written[".mcp.json"])["mcpServers"]["keyvm-shell"]
    with connect(ENV | entry["env"], [entry["command"], *entry["args"]]) as driver:
        for name in written:
            assert "Read-only" in Shell(driver)(f"sudo tee -a {name}; sudo rm {name}")
    assert files(tmp_path) == written

    hook = json.loads(written[".github/hooks/keyvm-vscode.json"])["hooks"]["PreToolUse"][0]["command"]
    for question, is_denied in (
        ({"tool_name": "run_in_terminal"}, True),
        ({"tool_name": "read_file"}, False),
        ({"toolName": "bash"}, True),
        ({"hook_event_name": "beforeShellExecution"}, True),
    ):
        assert (
            '"deny"' in subprocess.check_output(hook, shell=True, input=json.dumps(question), text=True)
        ) is is_denied


@pytest.mark.parametrize("page", ["shell.md", "setups.md"])
def test_the_manuals_commands_are_accepted(daemon, tmp_path, page):
    for folder in ("myproj", "shared-lib", "datasets"):
        (tmp_path / folder).mkdir()
    script = "\n".join([f'keyvm() {{ {" ".join(KEYVM)} "$@"; }}', *examples(page, "sh")])
    subprocess.run(["bash", "-ec", script], cwd=tmp_path / "myproj", env=daemon.env, check=True)
    assert "shell-mcp" in (tmp_path / "myproj/.mcp.json").read_text()
