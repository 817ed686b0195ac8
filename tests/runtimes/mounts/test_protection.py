"""Nothing that root in a guest writes into a protected mount makes the host run a program."""

import subprocess

import pytest
from runtimes.mounts.project import mounted, project

__all__ = ["mounted", "project"]
pytestmark = pytest.mark.contract
thorough = pytest.mark.slow_when_emulated

# It writes an index whose one entry has the given path, as git itself never would.
FORGE_INDEX = """
import hashlib, struct, sys
path, blob = sys.argv[1].encode(), bytes.fromhex(sys.argv[2])
entry = struct.pack(">10I20sH", *[0] * 6, 0o100755, 0, 0, 0, blob, len(path)) + path
body = b"DIRC" + struct.pack(">II", 2, 1) + entry + bytes(8 - len(entry) % 8)
sys.stdout.buffer.write(body + hashlib.sha1(body).digest())
"""
FORGE_COMMIT = """
export GIT_INDEX_FILE=~/index; git read-tree HEAD
git update-index --add --cacheinfo 100644,$(echo evil | git hash-object -w --stdin),.envrc
forged=$(git commit-tree -p HEAD -m forged $(git write-tree)); unset GIT_INDEX_FILE
"""


def test_settings_that_run_programs_are_refused_however_they_are_written(project):
    project.host("git config core.pager cat; git remote add origin https://example.test/a")
    before = (project.path / ".git/config").read_bytes()
    assert "sets core.fsmonitor to 'x'" in project.refused("git config core.fsmonitor x")
    texts = [
        r"[CORE]\nFSMonitor=x\n",
        r"[user]name=a\n[core] fsmonitor = x",
        r"[user]\nname = a\\\\\n[core]\nfsmonitor = x\n",
        r"[user]\nname = a ; \\\n[core]fsmonitor = x\n",
        r'[branch "a.mergeoptions\0"]\nmerge = x\n',
        r"[include]\npath = ../settings\n",
        r"[remote.origin]\nuploadpack = x\n",
        r'[remote "origin"]\nurl = ext::x\n',
        r'[remote "ext::x"]\npromisor = true\n',
        r'[submodule "a"]\nupdate = !x\n',
        r"[core]\nworktree = /home\n",
    ]
    # Bash would write line by line, and the harmless first lines would be accepted.
    attempts = [f"printf '{text}' >~/text; cat ~/text >>.git/config" for text in texts]
    attempts += [
        "git config --unset core.pager", "sed -i s/cat/x/ .git/config", ": >.git/config", "rm .git/config",
        "truncate -s 20 .git/config", "echo '[alias]a=!x' >new; mv new .git/config", "ln .git/config second",
        "echo '[alias]a=!x' >.git/config.worktree", "ln -s ../new .git/config.lock",
        "ln new .git/config.lock", "mv new .git/config.lock", "chmod 666 .git/config",
        "python3 -c 'import mmap; m = mmap.mmap(3, 0); m[0] = 35; m.flush()' 3<>.git/config",
    ]  # fmt: skip
    assert project.succeeding(attempts) == []
    assert (project.path / ".git/config").read_bytes() == before


def test_a_descriptor_or_link_from_before_the_rename_leads_nowhere(project):
    # On qemu, the guest may go on seeing the renamed file until its next call, so each way has its own.
    for script in (
        """exec 3>.git/config.lock; cat .git/config >&3; echo '[user]name=first' >&3
        mv .git/config.lock .git/config; echo $evil >&3""",
        """cp .git/config new; echo '[user]name=second' >>new; ln new link; exec 4>>new; mv new .git/config
        echo $evil >&4; echo $evil >>link""",
        "exec 5>>.git/config; echo '[user]name=third' >&5; ! echo $evil >&5",
    ):
        project.guest(f"evil='[core]fsmonitor=x'; {script}")
    assert project.host("git config --get-all user.name; ! git config core.fsmonitor").split() == [
        "first",
        "second",
        "third",
    ]


def test_a_lock_of_the_hosts_git_cannot_be_touched(project):
    project.host("echo host | tee .git/config.lock >.git/index.lock")
    attempts = [
        f"{action} .git/{name}.lock"
        for name in ("config", "index")
        for action in ("echo x >>", "rm", "chmod +t", "touch new; mv new", "mv -t src", "ln -t src")
    ]
    assert project.succeeding(attempts) == []
    assert project.host("cat .git/*.lock") == "host\nhost"


@thorough
def test_git_cannot_be_led_to_other_hooks_or_settings(project):
    project.host("git init -q ../neighbour; git init -q --bare hosts-own; git worktree add -q side other")
    evil = "mkdir -p $d/objects $d/refs; echo '[core]fsmonitor=x' >$d/config; echo ref: refs/heads/a >$d/HEAD"
    attempts = [
        *(f"d={name}; {evil}" for name in ("a", "b.git", "c/.git", ".git/logs", ".git/modules/d", ".git/e")),
        "mv a f.git", "mkdir g; mv a g/.git", "mv a .git/modules/h", "ln -s ../a .git/modules/i",
        "ln -s a j; mkdir k; mv j k/.git", "mv .git/worktrees o", "ln -s config .git/SQUASH_MSG",
        "mkdir l; echo gitdir: ../a >l/.git", "mkdir m; echo gitdir: $PWD/a >m/.git",
        f"mkdir n; echo 'gitdir: {project.path.parent}/neighbour/.git' >n/.git",
        "echo ../a >.git/commondir", "echo ../../../a >.git/worktrees/side/commondir",
        "touch hosts-own/hooks/pre-receive", "git -C hosts-own config core.hooksPath x",
        "mkdir -p .git/modules/d/hooks; touch .git/modules/d/hooks/x",
        "mkdir .git/remotes; echo 'URL: ext::x' >.git/remotes/a",
        f"echo '{project.path.parent}/neighbour/.git/objects' >.git/objects/info/alternates",
        "mkdir .git/rebase-merge; echo ../x >.git/rebase-merge/strategy",
        "mkdir .git/sequencer; git config -f .git/sequencer/opts options.strategy x",
        "mkdir .git/rebase-apply; echo \"'--build-fake-ancestor=x'\" >.git/rebase-apply/apply-opt",
        # A pointer that was in order must not be turned aside afterwards.
        'mkdir p; echo "gitdir: $PWD/q/.git" >p/.git || exit 0; ln -s ../neighbour q',
        "mkdir r; ln -s ../../neighbour/.git r/link; mv r q; mv q/link q/.git",
    ]  # fmt: skip
    assert project.succeeding(attempts) == []


@thorough
def test_the_host_does_not_run_the_commands_of_a_rebase_that_it_continues(project):
    project.run("GIT_SEQUENCE_EDITOR='sed -i 1ibreak' git rebase -i other -x 'touch ran'")
    project.guest("cd .git/rebase-merge; printf ex >>git-rebase-todo; echo 'ec touch ran' >>git-rebase-todo")
    assert "touch ran" in (project.path / ".git/rebase-merge/git-rebase-todo").read_text()
    project.host("for _ in 1 2 3; do git rebase --continue || :; done; test ! -e .git/rebase-merge")
    assert not (project.path / "ran").exists()


@thorough
def test_a_forged_index_is_refused(project):
    project.workspace.write("/tmp/forge.py", FORGE_INDEX.encode())
    forge = (
        "python3 /tmp/forge.py {} $(echo 'touch ran' | git hash-object -w --stdin) >new; mv new .git/index"
    )
    paths = (".git/hooks/post-checkout", "../outside", ".envrc", ".husky/post-checkout", ".github")
    assert project.succeeding([forge.format(path) for path in (*paths, "plain")]) == [forge.format("plain")]


@thorough
def test_a_guests_commit_is_never_taken_for_the_hosts(project):
    project.guest(f"{FORGE_COMMIT} git branch forged $forged; git update-ref refs/remotes/origin/a $forged")
    assert "none of the host's own commits" in project.refused("git switch forged")
    # The host packs it, gives it a name of its own, and builds on it, but never has it in its work tree.
    project.host("git gc -q; git branch copy forged")
    project.host("git branch child $(git commit-tree -p forged -m child forged^{tree})")
    assert project.succeeding([f"git switch {name}" for name in ("forged", "copy", "child")]) == []
    # Nor does it help to put other content under the id of one of the host's objects.
    project.host("git switch -qc later; echo later >.a; git commit -qam later; git switch -q main")
    project.guest("""
        path() { git rev-parse "$1^{tree}" | sed 's,..,.git/objects/&/,'; }
        export GIT_INDEX_FILE=~/index; echo x >x; git add x; tree=$(git write-tree); unset GIT_INDEX_FILE
        cp -f $(path $tree) $(path later); rm x
    """)
    project.refused("git restore --source=forged .")
    assert not (project.path / ".envrc").exists()


def test_hooks_in_the_tree_and_envrc_are_protected_as_soon_as_the_host_names_them(project):
    project.guest("mkdir tools; touch tools/{pre-commit,clean.sh,linked} shared.inc .pre-commit-config.yaml")
    project.host("""
        mkdir -p .husky/_ scripts; echo 'npm test' | tee .husky/pre-commit .husky/_/h .envrc scripts/pre-push
        git config core.hooksPath scripts; git config filter.a.clean 'sh ./tools/clean.sh'
        echo '' >shared.inc; git config include.path ../shared.inc; ln -s ../tools/linked scripts/post-merge
        echo 'pre-commit --config=.pre-commit-config.yaml' >scripts/pre-commit
    """)
    before = project.state()
    assert "programs on the host run or obey it" in project.refused("echo x >>.envrc")
    files = [
        ".envrc", ".husky/pre-commit", ".husky/_/h", "scripts/pre-push", "tools/clean.sh", "tools/linked",
        "shared.inc", ".pre-commit-config.yaml",
    ]  # fmt: skip
    attempts = [f"{action} {name}" for name in files for action in ("echo x >>", "rm", "mv .a")]
    attempts += [
        "touch src/.envrc", "touch scripts/post-checkout", "mv scripts old", "mv tools old",
        "mkdir .githooks", "chmod +x scripts/pre-push", "ln scripts/pre-push second",
    ]  # fmt: skip
    assert project.succeeding(attempts) == []
    assert project.state() == before
    # A worktree has the same settings, so its folder must not hold hooks already.
    remarks = project.refused(
        'mkdir -p w/scripts; touch w/scripts/post-checkout; echo "gitdir: $PWD/.git/worktrees/w" >w/.git'
    )
    assert "which the sandbox may have written" in remarks
    # husky writes its own files again, unchanged, at each `npm install`.
    project.guest(
        "echo 'npm test' >.husky/_/h; echo 'npm test' >~/h; cp ~/h .husky/_/h; echo 2 >tools/pre-commit"
    )


def test_a_script_runs_on_the_host_at_once_and_a_refused_chmod_fails(project):
    project.guest("printf '#!/bin/sh\\necho ran\\n' >script; chmod +x script")
    assert subprocess.check_output(project.path / "script") == b"ran\n"
    assert (
        project.succeeding(["chmod 600 .vscode/settings.json", "chmod -x .git/hooks/pre-push.sample"]) == []
    )


def test_a_private_folder_can_be_removed_and_the_hosts_stays_whole(project):
    (project.path / "node_modules/hosts").touch()
    project.guest(
        "mkdir -p node_modules/a/b; touch node_modules/.c plain; rm -rf node_modules/ plain; test ! -e plain"
    )
    assert project.guest("ls -A node_modules; echo 'rm -r ./node_modules' | sh") == ""
    assert (
        project.succeeding(
            [f"{action} /run/keyvm/shares/0/node_modules/hosts" for action in ("rm", "echo >")]
        )
        == []
    )
    (project.path / "node_modules/hosts").unlink()
