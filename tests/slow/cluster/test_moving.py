from harness import Counter


def test_a_process_that_counts_in_memory_goes_on_at_another_node(cluster):
    workspace = cluster.front.open()
    counter = Counter(workspace)
    visited = []
    for count in (1, 2, 3):
        assert counter.next() == count
        visited.append(cluster.node_of(workspace.id))
        assert workspace.suspend(durable=True)["durable"]
        cluster.leave_open(*([node for node in cluster.workers if node not in visited] or cluster.workers))
        assert workspace.resume()["memory_restored"]
    assert set(visited) == set(cluster.workers)
