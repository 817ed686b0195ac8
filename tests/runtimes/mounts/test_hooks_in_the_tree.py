"""With hooks in the work tree, a guest's refs and objects cannot give the host's git a new hook to run."""

import pytest
from runtimes.mounts.project import mounted, project

__all__ = ["mounted", "project"]
pytestmark = [pytest.mark.contract, pytest.mark.slow_when_emulated]

HOOKS = """
mkdir -p tools/hooks; echo 'exit 0' >tools/hooks/post-checkout; chmod +x tools/hooks/*
git add .; git commit -qm hooks; git config core.hooksPath tools/hooks
"""
# `forged` changes the hook, and its child `undone` changes it back.
FORGE = """
export GIT_INDEX_FILE=~/index; git read-tree HEAD; blob=$(echo 'touch ran' | git hash-object -w --stdin)
git update-index --add --cacheinfo 100755,$blob,tools/hooks/post-checkout
forged=$(git commit-tree -p HEAD -m forged $(git write-tree)); unset GIT_INDEX_FILE
echo $blob $forged $(git commit-tree -p $forged -m undone HEAD^{tree})
"""


def test_everyday_commands_work(project):
    project.host(HOOKS)
    project.guest("""
        git clone -q . ~/theirs; git -C ~/theirs commit -q --allow-empty -m theirs
        git remote add origin ~/theirs; echo 5 >.a; git commit -qam 'ref: mine'
        git -c fetch.unpackLimit=1 pull -q --rebase origin main; git fetch -q; git tag -am tag v1
        echo 6 >.a; touch new; git stash -qu; git stash pop -q; git gc -q; git fsck
        git worktree add -q side -b side; git -C side commit -q --allow-empty -m side
    """)
    assert project.host("git fsck --no-dangling; git log --format=%s -3 side --; cat .a").splitlines() == [
        *("side", "ref: mine", "theirs", "6")
    ]


def test_no_ref_can_lead_to_a_changed_hook(project):
    project.host(HOOKS)
    blob, forged, undone = project.guest(FORGE).split()
    remarks = project.refused(f"git branch forged {forged}")
    assert "a version of tools/hooks/post-checkout" in remarks
    assert "on the host" in remarks
    files = ("HEAD", "ORIG_HEAD", "FETCH_HEAD", "other", "refs/heads/a", "logs/refs/stash", "info/grafts")
    attempts = [
        *(f"echo {forged} >~/ref; cp ~/ref new; mv new .git/{name}" for name in files),
        f"echo {forged} >.git/MERGE_HEAD",
        f"git update-ref refs/remotes/origin/main {undone}",
        f"git tag -am tag v1 {forged}",
        f"git tag tree {forged}^{{tree}}",
        f"git replace HEAD:tools/hooks/post-checkout {blob}",
        f"echo '{forged} refs/heads/packed' >.git/packed-refs",
        f"echo {'1' * 40} >.git/refs/heads/later",
        "echo 'ref: logs/a' >.git/refs/heads/symbolic",
    ]
    assert project.succeeding(attempts) == []
    # What the host has made reachable itself is the host's decision.
    project.host(f"git branch reviewed {forged}")
    project.guest(f"git branch copy {undone}")


def test_no_object_can_get_other_content(project):
    project.host(HOOKS)
    blob = project.guest(FORGE).split()[0]
    hook = project.host("git rev-parse HEAD:tools/hooks/post-checkout")
    theirs, ours = (f".git/objects/{one[:2]}/{one[2:]}" for one in (blob, hook))
    swap = f"b = open('p.idx', 'rb').read().replace(bytes.fromhex('{blob}'), bytes.fromhex('{hook}'))"
    project.guest(f"""
        echo {blob} | git pack-objects -q --stdout >p.pack; git index-pack p.pack; git init -q plain
        python3 -c "{swap}; open('forged.idx', 'wb').write(b)"; mv p.pack .git/objects/pack/p.pack
        echo forged >graph; mv graph .git/objects/info/commit-graph
    """)
    attempts = [
        f"cat {theirs} >{ours}",
        f"cp {theirs} new; mv -f new {ours}",
        f"ln {ours} second",
        "mv forged.idx .git/objects/pack/p.idx",
        "echo $PWD/plain/.git/objects >.git/objects/info/alternates",
    ]
    assert project.succeeding(attempts) == []
    assert project.host(f"git cat-file blob {hook}; ls .git/objects/info/commit-graph || :") == "exit 0"
    assert b"TREE" in (project.path / ".git/index").read_bytes()
    project.guest("git read-tree HEAD")
    assert project.host("git diff --cached 2>&1") == ""
    assert b"TREE" not in (project.path / ".git/index").read_bytes()


@pytest.mark.heavy
def test_merges_rebases_clones_and_submodules_work(project):
    project.host(f"{HOOKS} git switch -qc newer; echo : >tools/hooks/post-checkout; git commit -qam newer")
    project.host("git switch -q main; git gc -q")
    project.guest("""
        echo a >a; git add a; git commit -qm a; git merge -q --no-edit newer; git cherry-pick other
        echo 7 >.a; GIT_SEQUENCE_EDITOR=: git rebase -qi --autostash newer; git commit -qam seven
        git bisect start HEAD HEAD~2 >/dev/null; git bisect reset; git branch -m main trunk
        git init -q --bare ~/r.git; git remote add origin ~/r.git; git push -qu origin trunk
        git clone -q . copy; git submodule add -q "$PWD/copy" lib; git commit -qm lib
        git notes add -m note; git gc -q; git gc -q; git fsck
    """)
    assert (
        project.host("git fsck --no-dangling 2>&1; git status --porcelain; cat tools/hooks/*")
        == "?? copy/\n:"
    )
