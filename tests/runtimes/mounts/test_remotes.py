"""A guest can add remotes, and cannot redirect what the host has set up."""

import pytest
from runtimes.mounts.project import mounted, project

__all__ = ["mounted", "project"]
pytestmark = [pytest.mark.contract, pytest.mark.slow_when_emulated]

ORIGIN = "git init -q --bare origin.git; git remote add origin ./origin.git; git push -qu origin main"


def test_the_hosts_pushes_cannot_be_redirected(project):
    project.host(ORIGIN)
    project.guest("git remote add fork ~/fork.git; git config extensions.worktreeConfig true")
    state = "git config --local -l; git for-each-ref"
    before = project.host(state)
    assert "the host's remote origin" in project.refused("git remote set-url origin ~/fork.git")
    attempts = [
        "git remote set-url --push origin ~/fork.git",
        "git remote remove origin",
        "git remote rename origin old",
        "git config --worktree remote.origin.pushurl ~/fork.git",
        "git config url./fork.insteadOf ./origin",
        "git config remote../origin.git.url ~/fork.git",
        "git config remote.pushDefault fork",
        "git config branch.main.remote fork",
        "git config branch.main.pushRemote fork",
        "git config branch.other.remote fork",
        "git config remote.fork.fetch '+refs/heads/*:refs/remotes/origin/*'",
    ]
    assert project.succeeding(attempts) == []
    assert project.host(state) == before
    project.guest("git branch -qD other; git branch other; git branch --unset-upstream main")
    assert project.succeeding([f"git config branch.{name}.remote fork" for name in ("main", "other")]) == []


def test_a_guest_has_its_own_remotes_and_upstreams(project):
    project.host(ORIGIN)
    project.guest("""
        git init -q --bare ~/fork.git; git remote add fork ~/wrong; git remote set-url fork ~/fork.git
        git push -qu origin other; git switch -qc mine; git push -qu fork mine; git remote rename fork own
    """)
    assert project.host("git config branch.other.remote; git config branch.mine.remote") == "origin\nown"
    project.guest("git remote remove own; git branch -m main trunk")
    assert project.host("git remote; git config branch.trunk.remote") == "origin\norigin"
