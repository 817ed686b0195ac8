import pytest
from harness import refusal, wait_until

URL = "http://127.0.0.1:8000/cgi-bin/git/origin"
ORIGIN = """set -e; mkdir -p served/cgi-bin; cd served; ln -s /usr/lib/git-core/git-http-backend cgi-bin/git
git init -q origin; cd origin; git config uploadpack.allowFilter true
git config uploadpack.allowAnySHA1InWant true
for n in 1 2 3; do mkdir -p d; echo $n >d/file; git add .
    git -c user.name=a -c user.email=a@b commit -qm $n; done
git branch old HEAD~; cd ..; python3 -m http.server --cgi >/dev/null 2>&1 &"""


@pytest.fixture(scope="module")
def clone(ws):
    ws.sh(ORIGIN, env={"GIT_HTTP_EXPORT_ALL": "1"})
    wait_until(lambda: ws.run("true </dev/tcp/127.0.0.1/8000").exit_code == 0, "the server")
    return lambda path, **fields: ws.json("POST", "/git/clone", json={"url": URL, "path": path, **fields})


@pytest.mark.parametrize(
    ("fields", "commits", "missing"),
    [
        ({"parallelism": 4}, 3, 0),
        ({"branch": "old", "depth": 1}, 1, 0),
        ({"filter": "blob:none"}, 3, 2),
        ({"filter": "tree:0"}, 3, 2),
    ],
)
def test_clones(ws, clone, key, fields, commits, missing):
    result = clone(key, **fields)
    assert result["exit_code"] == 0, result
    listed = ws.sh(
        f"cd {key}; cat d/file; git rev-list --count HEAD; git rev-list --objects --missing=print HEAD"
    ).split()
    assert listed[:2] == ["2" if "branch" in fields else "3", str(commits)]
    assert sum(word.startswith("?") for word in listed) == missing


def test_what_starts_with_a_dash_stays_data(ws, clone):
    attack = "--upload-pack=touch /tmp/ran"
    for url in (attack, "ext::sh -c touch% /tmp/ran", "file:///etc"):
        assert refusal(ws.request("POST", "/git/clone", json={"url": url, "path": "x"}))[0] == 422
    assert f"branch {attack} not found" in clone("x", branch=attack)["stderr"]
    assert clone("--bare")["exit_code"] == 0
    assert ws.sh("cat -- --bare/d/file; ls x /tmp/ran 2>/dev/null | wc -l") == "3\n0"


def test_status_and_commit(ws, clone):
    def status(path="work"):
        return ws.json("GET", "/git/status", params={"path": path})

    def commit(message, **fields):
        return ws.json("POST", "/git/commit", json={"path": "work", "message": message, **fields})

    clone("work")
    ws.sh("cd work; git mv d/file 'new name'; touch -- '-a ü' '*'")
    assert status()["entries"] == [
        {"xy": "R ", "path": "new name", "orig_path": "d/file"},
        {"xy": "??", "path": "*"},
        {"xy": "??", "path": "-a ü"},
    ]
    assert commit("one", paths=["*"], author_name="A. Name")["exit_code"] == 0
    assert commit("two", all=False)["exit_code"] == 0
    assert status()["entries"] == [{"xy": "??", "path": "-a ü"}]
    made = commit("--amend $(id)\n\n'body'")["commit"]
    assert ws.sh("cd work; git log -3 --format='%an %s'; git rev-parse HEAD").splitlines() == [
        *("keyvm --amend $(id)", "keyvm two", "A. Name one", made)
    ]
    assert (
        status().items() >= {"branch": "main", "clean": True, "upstream": "origin/main", "ahead": 3}.items()
    )
    assert commit("nothing")["exit_code"] == 1
    assert "not a git repository" in status("/tmp")["stderr"]
