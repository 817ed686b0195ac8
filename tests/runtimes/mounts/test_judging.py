"""The verdicts on what real git produces, with no machine. Each file arrives by a rename, as git's do."""

import os
import subprocess

import pytest
from runtimes.mounts.project import ENV

from keyvm.runtimes.sharing.host_files import Creator
from keyvm.runtimes.sharing.protection import Protection
from keyvm.runtimes.sharing.refusals import RefusedError
from keyvm.runtimes.sharing.rules import Paths

START = """
git init -qb main host; cd host; mkdir hooks; echo : >hooks/post-merge; git add .; git commit -qm one
git config core.hooksPath hooks; git remote add origin /a; git config branch.main.remote origin
git clone -q . ../guest; cd ../guest; echo a >a; git add .; git commit -qm plain
echo b >hooks/post-merge; git commit -qam forged; git revert --no-edit HEAD
git rev-list --objects HEAD | git pack-objects -q ../p; mv ../p-*.pack ../p.pack; mv ../p-*.idx ../p.idx
"""


def test_objects_refs_and_remotes(tmp_path):
    def run(script):
        return subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, env=os.environ | ENV)

    def put(name, content):
        (tmp_path / "host/new").write_bytes(content)
        (tmp_path / "host/.git" / name).parent.mkdir(exist_ok=True)
        protection.rename(f"{root}/new", f"{root}/.git/{name}", 0)

    run(START)
    root = str(tmp_path / "host")
    protection = Protection({root: root}, Paths(), str(tmp_path / "state"), Creator(None), print, 0)
    undone, forged, plain, _ = run("git -C guest rev-list HEAD").splitlines(keepends=True)
    loose = f"objects/{plain[:2].decode()}/{plain[2:40].decode()}"
    settings = run("cat host/.git/config")
    put(loose, run(f"cat guest/.git/{loose}"))
    for kind in ("pack", "idx"):
        put(f"objects/pack/p.{kind}", run(f"cat p.{kind}"))
    put("refs/heads/mine", plain)
    put("config", settings + b'[remote "b"]url=/b\n[branch "mine"]remote=b\n')
    for name, content, reason in (
        ("refs/heads/a", forged, "hooks/post-merge"),
        ("ORIG_HEAD", undone, "hooks/post-merge"),
        (f"objects/00/{'0' * 38}", run(f"cat guest/.git/{loose}"), "its name stands for"),
        ("objects/pack/p.idx", run("cat p.idx p.idx"), "not the index"),
        ("config", settings.replace(b"= /a", b"= /b"), "host's remote origin"),
        ("config", settings + b'[branch "main"]pushremote=b\n', "host's branch main"),
    ):
        with pytest.raises(RefusedError, match=reason):
            put(name, content)
    assert run("cd host; git fsck --no-dangling; git log -1 --format=%s mine") == b"plain\n"
