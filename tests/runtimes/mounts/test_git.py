"""Every git command in a protected mount completes, or is refused before it has changed anything."""

import pytest
from runtimes.mounts.project import mounted, project

__all__ = ["mounted", "project"]
pytestmark = pytest.mark.contract
thorough = pytest.mark.slow_when_emulated

# A colleague's commit, which only the sandbox has fetched, changes the editor's settings.
COLLEAGUE = """
git clone -q . ~/theirs; cd ~/theirs; echo 3 >.a; echo 3 >src/z; echo theirs >.vscode/settings.json
git rm -q gone; mkdir -p added/deep; echo added >added/deep/file; ln -s z src/link; git add .
git commit -qm three; cd - >/dev/null; git remote add origin ~/theirs; git fetch -q origin
"""


def test_remotes_upstreams_and_branches(project):
    project.guest("""
        git init -q --bare ~/r.git; git remote add origin ~/r.git; git push -qu origin main
        git push -q origin other:only-there; git fetch -q; git switch -q only-there
    """)
    assert project.host("git config branch.main.remote; git config branch.only-there.merge").split() == [
        "origin",
        "refs/heads/only-there",
    ]
    assert project.host("git status --porcelain; cat .vscode/settings.json; git branch --show-current") == (
        "two\nonly-there"
    )
    # Editors keep keys of their own in a branch's section, which git moves and removes with it.
    project.host("git config branch.only-there.vscode-merge-base origin/main; git config core.pager cat")
    project.guest("git branch -m renamed; git config user.name 'A B'; git remote rename origin upstream")
    assert (
        project.host("git config branch.renamed.vscode-merge-base; git config user.name")
        == "origin/main\nA B"
    )
    project.guest("git switch -q main; git branch -qD renamed; git remote remove upstream")
    assert (
        project.host("git status --porcelain; git config core.pager; find .git -name '*.lock' -o -perm -1000")
        == "cat"
    )


@thorough
def test_repositories_inside_the_project(project):
    project.host("echo 'use nix' >.envrc; git add .; git commit -qm envrc")
    project.guest("""
        git init -q fresh; git -C fresh commit -q --allow-empty -m first
        git clone -q . copy; git clone -q --bare . bare.git
        git init -q --bare empty.git; git push -q empty.git main
        git worktree add -q trees/side -b side; (cd trees/side; echo s >s; git add s; git commit -qm side)
        git worktree add -q ~/outside other
        git submodule add -q "$PWD/copy" lib/sub; git commit -qm submodule
        git mv lib/sub lib/moved; git commit -qm moved
        git submodule deinit -q lib/moved; git submodule update -q --init
        git clone -q . second; mv second third; cp -r fresh copied; git -C copied fsck
    """)
    assert (
        project.host("git -C fresh config core.filemode; git -C trees/side log -1 --format=%s")
        == "true\nside"
    )
    for folder in ("copy", "third", "trees/side", "lib/moved"):
        assert project.host(f"cd {folder}; git status --porcelain; cat .envrc") == "use nix"
    project.guest("""
        git worktree remove trees/side; git rm -q lib/moved; git commit -qm removed
        rm -rf fresh copied copy third bare.git empty.git; git gc -q; git fsck
    """)
    assert project.host("git status --porcelain; git fsck --no-dangling") == ""
    assert "must end in `.git`" in project.run("git init --bare plain").stderr
    assert not (project.path / "plain").exists()


@pytest.mark.heavy
def test_history_can_be_rewritten(project):
    project.guest("""
        echo a >a; git add a; git commit -qm a; echo b >b; git add b; git commit -qm b
        git rebase -q other --exec 'echo ran >>~/log'
        GIT_SEQUENCE_EDITOR="sed -i 2s/pick/fixup/" git rebase -qi HEAD~2
        in_place='f() { t=$(cat "$1"); printf "%s\\nx echo edited >>~/log\\n" "$t" >"$1"; }; f'
        GIT_SEQUENCE_EDITOR=$in_place git rebase -qi HEAD~1
        git format-patch -q -1 -o ~; git reset -q --hard HEAD~2
        git cherry-pick -X theirs other; git am -q -3 -p1 ~/*.patch
        git bisect start HEAD HEAD~2 >/dev/null; git bisect run true >/dev/null; git bisect reset
        git config rerere.enabled true; git switch -qc clash HEAD~2; echo 9 >.a; git commit -qam clash
        ! git merge -s recursive main; echo 5 >.a; git commit -qam merged
        git sparse-checkout set src; git sparse-checkout disable
        git update-index --index-version 4; git pack-refs --all
    """)
    assert project.guest("cat ~/log").split() == ["ran", "ran", "edited"]
    assert project.host("git status --porcelain; cat .vscode/settings.json a b").split() == ["two", "a", "b"]


def test_the_hosts_versions_of_protected_files_come_and_go(project):
    project.host("""
        git switch -qc hooks; mkdir .husky; echo 'npm test' >.husky/pre-commit; chmod +x .husky/pre-commit
        ln -s .vscode .cursor; head -c 262144 /dev/urandom >.vscode/large; git rm -q .vscode/settings.json
        git add .; git commit -qm hooks
    """)
    states = {}
    for branch in ("hooks", "other", "main"):
        project.host(f"git switch -q {branch}")
        states[branch] = project.state()
    for branch, state in states.items():
        assert project.guest(f"git switch -q {branch}; git status --porcelain") == ""
        assert project.state() == state
    project.host("echo uncommitted >.vscode/settings.json; echo 5 >.a")
    assert project.guest("git stash -q; cat .vscode/settings.json; git stash pop -q") == "one"
    assert (
        project.guest("cat .vscode/settings.json; git reset -q --hard; cat .vscode/*") == "uncommitted\none"
    )


@pytest.mark.parametrize(
    "command",
    [
        "git switch -c theirs origin/main",
        "git pull --ff-only origin main",
        *(
            pytest.param(command, marks=pytest.mark.heavy)
            for command in (
                "git reset --hard origin/main",
                "git reset origin/main",
                "git merge --no-ff origin/main",
                "git rebase origin/main",
                "git cherry-pick origin/main",
                "git checkout origin/main -- .",
                "git format-patch -1 --stdout origin/main | git am",
                "git diff HEAD origin/main | git apply",
            )
        ),
    ],
)
def test_a_version_that_the_host_never_had_stops_the_whole_command(project, command):
    project.guest(COLLEAGUE)
    (project.path / "untracked").write_text("mine")
    if "rebase" not in command and "merge" not in command and "am" not in command:
        (project.path / "unique").write_text("changed")
    before = project.state()
    remarks = project.refused(command)
    assert ".vscode/settings.json" in remarks
    assert "the user" in remarks
    assert project.state() == before
    assert project.guest("git status --porcelain") == project.host("git status --porcelain")


@thorough
@pytest.mark.parametrize("command", ["git mv src", "git mv gone", "/usr/bin/git mv gone"])
def test_a_move_that_takes_in_a_protected_file_moves_nothing(project, command):
    project.host("mkdir to")
    before = project.state()
    assert ".vscode/settings.json" in project.refused(f"{command} .vscode/settings.json unique to")
    assert project.state() == before
    project.guest(f"{command} unique to; test -e to/unique")


@thorough
@pytest.mark.parametrize("command", ["clone --depth 1 ~/lib", "clone -q ~/lib/ other", "submodule add ~/lib"])
def test_a_clone_that_cannot_be_checked_out_leaves_nothing(project, command):
    project.guest("git init -q ~/lib; cd ~/lib; echo x | tee .a .envrc z; git add .; git commit -qm one")
    before = project.state()
    assert ".envrc would get a version" in project.refused(f"git {command}")
    assert project.state() == before
    assert not (project.path / ".git/modules/lib").exists()


# The second of two submodules has a file that the host has never had.
SUBMODULES = """
for name in a b; do git init -q ~/$name; echo x >~/$name/file; done; echo x >~/b/.envrc
for name in a b; do git -C ~/$name add .; git -C ~/$name commit -qm one; done
git clone -q . ~/super; cd ~/super; git submodule -q add ~/a; git submodule -q add ~/b; git commit -qm both
cd - >/dev/null; git pull -q ~/super main
"""


@thorough
@pytest.mark.parametrize("command", ["submodule update --init", "clone --recurse-submodules ~/super copy"])
def test_submodules_that_cannot_all_be_checked_out_leave_nothing(project, command):
    project.guest(SUBMODULES)
    before = project.state(), project.host("git config --local -l")
    assert ".envrc would get a version" in project.refused(f"git {command}")
    assert (project.state(), project.host("git config --local -l")) == before
    assert not list(project.path.glob(".git/modules/*"))


@thorough
def test_a_worktree_that_cannot_be_checked_out_leaves_no_folder_or_branch(project):
    project.guest(f"{COLLEAGUE} git branch -q old other")
    project.guest("cd ~/theirs; echo x >.envrc; git add .; git commit -qm envrc; git branch only-there")
    project.guest("git fetch -q origin")
    branches = "git branch -v; git config --local -l; git worktree list"
    before = project.state(), project.host(branches)
    for arguments in ("-b new trees/a origin/main", "--no-track -B old a origin/main", "a only-there"):
        assert ".envrc" in project.refused(f"git worktree add {arguments}")
        assert (project.state(), project.host(branches)) == before


@thorough
def test_the_hosts_worktrees_outside_the_mount_are_not_pruned(project):
    project.host("git worktree add -q ../side other; cd ../side; echo staged >.a; git add .a")
    project.guest("git worktree add -q ~/own; rm -rf ~/own")
    assert "still uses it" in project.run("git worktree prune").excerpts["notices"][0]
    project.guest("git -c gc.worktreePruneExpire=now gc -q")
    assert project.host("ls .git/worktrees; cd ../side; git status --porcelain; git show :.a").split() == [
        *("side", "M", ".a", "staged")
    ]


@thorough
def test_once_the_host_has_had_a_version_the_sandbox_can_have_it(project):
    project.guest(COLLEAGUE)
    project.host("git merge -q origin/main")
    project.guest("git switch -q other; git switch -q main")
    assert project.host("git status --porcelain; cat .vscode/settings.json") == "theirs"


@thorough
def test_a_checkout_that_would_change_a_hidden_file_is_refused_whole(project):
    project.host(
        "git switch -q other; echo secret >.env; git add .env; git commit -qm env; git switch -q main"
    )
    before = project.state()
    assert ".env is hidden" in project.refused("git switch other")
    assert project.state() == before


@thorough
def test_stash_and_clean_leave_protected_files_and_private_folders(project):
    project.host("mkdir .claude; echo x | tee .claude/settings.local.json src/.envrc u .a")
    before = project.state()
    project.guest("echo x >node_modules/x; git stash -qu; test ! -e u; git stash pop -q; rm node_modules/x")
    assert project.state() == before
    assert "Use `-u`" in project.run("git stash --all").stderr
    project.guest("echo x >node_modules/x; git clean -qfdx; test ! -e node_modules/x")
    assert project.host("git stash list; git status --porcelain").split() == ["M", ".a", "??", ".claude/"]


@thorough
def test_git_never_takes_away_the_set_up_that_keeps_commands_off_the_host(project):
    settings = project.path / ".claude/settings.json"
    project.host(
        "mkdir .claude; echo {} >.claude/settings.json; git add .; git commit -qm claude; echo 5 >.a"
    )
    settings.write_text(denied := '{"permissions": {"deny": ["Bash"]}}')
    project.guest("git stash -q; test $(cat .a) = 1; git stash pop -q")
    assert "was left as it is" in project.run("git reset --hard").excerpts["notices"][0]
    assert (settings.read_text(), project.host("git status --porcelain")) == (
        denied,
        "M .claude/settings.json",
    )
    project.guest("git commit -qam set-up; git switch -q other")
    assert settings.read_text() == denied
    project.run(
        "touch .git/index.lock; rm .claude/settings.json; echo {} >.claude/settings.json; rm .git/index.lock"
    )
    assert settings.read_text() == denied
