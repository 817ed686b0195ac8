import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keyvm.mcp.shell.flags import parse_mount
from keyvm.mcp.shell.paths import PathMap

POSIX = PathMap([parse_mount("/home/me/my app:/workspace"), parse_mount("/home/me/my app/docs:/docs")])
WINDOWS = PathMap([parse_mount(r"C:\Users\Me\My App:/workspace")])
words = st.text("abcXYZé日_0", min_size=1, max_size=6)
names = st.lists(words, min_size=1, max_size=2).map(" ".join)
roots = st.lists(names | st.sampled_from(["it's", "a (1)", "a.b"]), min_size=1, max_size=3)


def test_a_drive_letter_is_not_the_separator():
    mount = parse_mount(r"E:\My Work\api:/workspace:ro")
    assert (mount.host_path, mount.guest_path, mount.read_only) == (r"E:\My Work\api", "/workspace", True)


@pytest.mark.parametrize(
    ("text", "guest"),
    [
        ("/home/me/a:ro", "/home/me/a"),
        (r"E:\api", "/workspace"),
        ("/home", "/workspace"),
        ("/dev/shm/a", "/workspace"),
    ],
)
def test_a_folder_keeps_its_path_where_linux_allows(text, guest):
    assert parse_mount(text).guest_path == guest


@pytest.mark.parametrize(
    ("paths", "command", "expected"),
    [
        (POSIX, r"cat /home/me/my\ app/a '/home/me/my app/docs/b'", "cat /workspace/a '/docs/b'"),
        (POSIX, "ls '/home/me/my app2' './home/me/my app' '/HOME/me/my app'", None),
        (POSIX, "cc '-I/home/me/my app' --out=/home/me/my\\ app", "cc '-I/workspace' --out=/workspace"),
        (
            POSIX,
            "cat <<E >'/home/me/my app/a'\nit's /home/me/my app\nE\nls /home/me/my\\ app",
            "cat <<E >'/workspace/a'\nit's /home/me/my app\nE\nls /workspace",
        ),
        (POSIX, 'git commit -m "$(cat <<\'E\'\nSee "/home/me/my app\nE\n)"', None),
        (POSIX, "cat <<-A <<\\B\n\t/home/me/my app\n\tA\n/home/me/my app\nB", None),
        (
            POSIX,
            "echo $((1 << 2)) <<<E\nls '/home/me/my app'\nE",
            "echo $((1 << 2)) <<<E\nls '/workspace'\nE",
        ),
        (WINDOWS, "cat <<E\nC:\\Users\\Me\\My App\nE", None),
        (WINDOWS, r'cat "c:/users/ME/my app\src\a b.txt"', 'cat "/workspace/src/a b.txt"'),
        (WINDOWS, r"cd /c/Users/Me/My\ App/src && printf 'a\n'", r"cd /workspace/src && printf 'a\n'"),
        (WINDOWS, r'ls "C:\Users\Me\My Apple" "D:\Users\Me\My App"', None),
    ],
)
def test_commands(paths, command, expected):
    assert paths.to_guest(command) == (expected or command)


@pytest.mark.parametrize(
    ("paths", "output", "expected"),
    [
        (POSIX, 'File "/workspace/a.py", in /docs.', 'File "/home/me/my app/a.py", in /home/me/my app/docs.'),
        (POSIX, "/workspaces /workspace.old ~/workspace http://a.test/docs", None),
        (WINDOWS, "/workspace/src/a.ts:3:1 a/b", r"C:\Users\Me\My App\src\a.ts:3:1 a/b"),
    ],
)
def test_output(paths, output, expected):
    assert paths.to_host(output) == (expected or output)


@given(roots, st.lists(words, max_size=3), st.sampled_from(["/", "C:\\"]))
def test_a_path_in_output_can_be_used_in_the_next_command(root, rest, start):
    paths = PathMap([parse_mount(start + start[-1].join(root) + ":/w")])
    guest = "/".join(["/w", *rest])
    host = paths.to_host(guest)
    assert host == start + start[-1].join(root + rest)
    assert shlex.split(paths.to_guest(f'cat "{host}"')) == ["cat", guest]


@given(roots, words)
def test_only_whole_components_are_translated(root, more):
    host = "/" + "/".join(root)
    paths = PathMap([parse_mount(f"{host}:/w")])
    assert paths.to_guest(f'"{host}{more}"') == f'"{host}{more}"'
    assert paths.to_host(f"/w{more} /{more}/w") == f"/w{more} /{more}/w"


@given(st.lists(st.text("abcXYZ", min_size=1), min_size=1, max_size=3), st.sampled_from("/\\"))
def test_windows_paths_match_in_any_case_and_with_either_slash(root, slash):
    paths = PathMap([parse_mount("\\".join(["C:", *root]) + ":/w")])
    assert paths.to_guest(slash.join(["C:", *root]).swapcase() + f"{slash}File") == "/w/File"


@given(st.text())
def test_other_text_is_left_alone(text):
    assert (POSIX.to_guest(text), WINDOWS.to_guest(text), WINDOWS.to_host(text)) == (text, text, text)
