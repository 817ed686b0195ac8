"""The rules for mounted folders, with no machine. Git itself is the reference for its formats."""

import errno
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keyvm.runtimes.sharing.git import config, index, sequencer
from keyvm.runtimes.sharing.git.layout import Role, locate
from keyvm.runtimes.sharing.git.settings import check_edit
from keyvm.runtimes.sharing.refusals import BadContentError
from keyvm.runtimes.sharing.rules import Rules

RULES = Rules(hidden=["/p/conf/.env"], private=["/p/node_modules"])
names = st.lists(st.sampled_from(["a", "é", "src", "config", "hooks", ".env", "x y"]), max_size=4)


def number(check, path):
    try:
        check(path)
    except OSError as error:
        return error.errno
    return 0


@given(names)
def test_nothing_below_a_hidden_path_is_readable_and_nothing_above_it_movable(below):
    assert number(RULES.check_read, "/".join(["/p/conf/.ENV", *below])) == errno.EACCES
    assert number(RULES.check_change, "/".join(["/p/node_modules/a", *below])) == errno.EROFS
    assert number(RULES.check_redirect, "/p/conf") == errno.EACCES


@given(names)
def test_other_paths_are_free(parts):
    path = "/".join(["/p/confer", *parts])
    assert not any(number(check, path) for check in (RULES.check_read, RULES.check_redirect))
    assert locate(path, "/p") is None


@pytest.mark.parametrize(
    ("path", "role"),
    {
        ".GIT/Config": Role.CONFIG,
        "a/b.git/config.worktree": Role.CONFIG,
        ".git/modules/a/b/config": Role.CONFIG,
        ".git/modules/refs/hooks/x": Role.SEALED,
        ".git/worktrees/logs/index": Role.INDEX,
        ".git/worktrees/w/modules/a/hooks/x.lock": Role.SEALED,
        ".git/hooks/x.sample": Role.SAMPLE,
        ".git/refs/heads/config": Role.REF,
        ".git/modules/a/refs/heads/hooks/x": Role.REF,
        ".git/refs/heads/a.git/config.lock": Role.LOCK,
        ".git/logs/refs/heads/config": Role.DATA,
        ".git/COMMIT_EDITMSG": Role.DATA,
    }.items(),
)
def test_what_a_file_means_to_git(path, role):
    assert locate(f"/p/{path}", "/p").role is role


PIECES = [
    "[core]", "[A.b]", '[a "B.c"]', '[a  "q\\"\\x"]', "[", "]", "Key", "k-1", "k = ", "=", "v", "é", '"',
    "\\", "\\\\", "\\n", "\\\n", "\n", "\n", "\n", "\r\n", "\r", " ", "\f", "#", ";", "\ufeff",
]  # fmt: skip
values = st.lists(st.sampled_from(PIECES[9:]), max_size=6).map(lambda value: f"k = {''.join(value)}\n")


@settings(max_examples=400)
@given(st.sampled_from(["", "\ufeff"]), st.lists(st.sampled_from(PIECES) | values, max_size=6))
def test_configuration_is_read_as_git_reads_it(start, pieces):
    content = f"{start}[s]{''.join(pieces)}".encode()
    git = subprocess.run(["git", "config", "-f", "-", "-lz"], input=content, capture_output=True)
    try:
        ours = [
            one.name if one.value is None else f"{one.name}\n{one.value}" for one in config.parse(content)
        ]
    except BadContentError:
        assert git.returncode
        return
    # Before 2.45, git turned a tab or a carriage return inside a value into a space.
    assert (git.returncode, git.stdout.decode().replace("\r", " ")) == (
        0,
        "".join(f"{one}\0" for one in ours).replace("\r", " "),
    )


def is_accepted(before, after):
    try:
        check_edit(
            config.parse(before.encode()), config.parse(after.encode()), lambda path: "home" not in path
        )
    except BadContentError:
        return False
    return True


@pytest.mark.parametrize(
    ("address", "accepted"),
    [
        *(
            (one, True)
            for one in ("https://a.test/b", "git@a.test:b/c.git", "ssh://u@[::1]:22/b", "../b", ".")
        ),
        *(
            (one, False)
            for one in ("ext::a", "::a", "a://b", "-a", "ssh://-a/b", "a$(b):c", "file:///home/a")
        ),
    ],
)
def test_addresses(address, accepted):
    assert is_accepted("", f'[remote "a"]url={address}') is accepted


@pytest.mark.parametrize(
    ("after", "accepted"),
    [
        ('[core]pager=a\npager=b\n[user]name=c\n[branch "new"]mergeoptions=d', True),
        ("[core]pager=a\npager=b", True),
        ("[core]pager=b\npager=a", False),
        ("[core]pager=a\npager=b\npager=a", False),
        ("[core]pager=a", False),
        ('[core]pager=a\npager=b\n[branch "old"]mergeoptions=e', False),
        ('[core]pager=a\npager=b\n[branch "old"]merge=--upload-pack', False),
    ],
)
def test_the_hosts_settings_stay_as_they_are(after, accepted):
    assert is_accepted('[core]pager=a\npager=b\n[branch "old"]mergeoptions=d', after) is accepted


@pytest.mark.parametrize(("version", "algorithm"), [(2, "sha1"), (3, "sha256"), (4, "sha1")])
def test_an_index_is_read_as_git_reads_it(tmp_path, version, algorithm):
    script = f"""
        git init -q --object-format={algorithm}; mkdir -p a/b; touch a/b/é a/bc z; git add a; git add -N z
        git update-index --add --cacheinfo 100755,$(git hash-object -w z),{"long/" * 900}name
        git -c index.threads=2 update-index --force-write-index --index-version {version}
    """
    subprocess.run(["bash", "-ec", script], cwd=tmp_path, check=True)
    stored = tmp_path / ".git/index"
    content = stored.read_bytes()
    stored.write_bytes(index.without_shortcuts(content, algorithm))
    assert b"EOIE" in content
    assert b"EOIE" not in stored.read_bytes()
    listed = subprocess.check_output(["git", "ls-files", "-sz"], cwd=tmp_path).split(b"\0")[:-1]
    entries = sorted(index.parse(content, algorithm).entries)
    assert [b"%o %s 0\t%s" % (one.mode, one.object_id.encode(), one.path) for one in entries] == listed
    with pytest.raises(BadContentError):
        index.parse(content[:-1], algorithm)


def test_commands_of_a_rebase_are_confined_once():
    todo = sequencer.confine_commands(b"pick 1 exec a\n exec  b\nx\tc\n# exec d\n")
    assert todo.count(b"exit 1") == 2
    assert sequencer.confine_commands(todo) == todo
