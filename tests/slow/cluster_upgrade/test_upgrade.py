"""Today's nodes take over the database and the bucket of a cluster that a release has run."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from clusters.cluster import Cluster
from features.teams.people import Server
from harness import wait_until
from releases import contents
from releases.history import RELEASES, check_out, short


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("commit", RELEASES, ids=short)
def test_all_that_a_release_stored_is_there_for_nodes_with_empty_disks(commit, tmp_path, request):
    release = check_out(commit, tmp_path)
    cluster = Cluster(tmp_path / "cluster", KEYVM_SIGNUP="open", KEYVM_RELEASE_AFTER_SECONDS=2, **release)
    request.addfinalizer(cluster.tear_down)
    server = Server(cluster.start().front.home)
    contents.write_lodger(server)
    contents.write_tree(server)
    machine = contents.write_machine(server)
    team = contents.write_team(server)
    for key in ("earlier/machine", "earlier/lodger"):
        assert contents.find(server, key).suspend(durable=True)["durable"]
    held = "SELECT id FROM cluster_placements WHERE node IS NOT NULL"
    wait_until(lambda: not cluster.postgres.query(held), "the nodes to let go of everything")

    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda node: node.kill(signal.SIGTERM), cluster.nodes))
    for node in cluster.nodes:
        assert "Traceback" not in node.log
        del node.env["PYTHONPATH"]
        shutil.rmtree(node.home)
    cluster.recover()

    workspace = contents.wake(server, "earlier/machine")
    assert workspace.view()["upgrade_available"], "this machine should have an agent that is not today's"
    contents.check_port_and_secret(workspace, machine)
    contents.check_machine(workspace, machine)
    contents.check_lodger(server)
    contents.check_cached_steps(server)
    contents.check_tree(contents.find(server, "earlier/tree"))
    contents.check_team(server, team)
    server.holders.pop().delete_own_workspaces()
