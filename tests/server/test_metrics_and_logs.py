import json

import pytest
from harness import HELD
from prometheus_client.parser import text_string_to_metric_families

pytestmark = pytest.mark.single_host


def read_metrics(daemon):
    families = text_string_to_metric_families(daemon.api.get("/metrics").text)
    return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}


def test_metrics_count_and_name_nothing_of_a_users(daemon, ws):
    before = read_metrics(daemon)
    ws.suspend()
    after, suspends = read_metrics(daemon), ("keyvm_operation_seconds_count", "suspend", "succeeded")
    assert after[suspends] == before.get(suspends, 0) + 1
    assert after["keyvm_workspaces", "suspended"] == before["keyvm_workspaces", "suspended"] + 1
    assert after["process_resident_memory_bytes",] > 0
    assert ws.id not in repr(after)


def test_a_requests_id_is_in_the_lines_that_it_causes(daemon, ws):
    answers = [ws.request("POST", "/snapshot", json={}, headers=HELD), ws.request("GET", "/no-such-route")]
    daemon.finish(answers[0])
    lines = [json.loads(line) for line in daemon.log.splitlines() if line.startswith("{")]
    assert [
        [line["message"] for line in lines if line.get("request_id") == answer.headers["x-request-id"]]
        for answer in answers
    ] == [["snapshot ended"], ["request"]]
