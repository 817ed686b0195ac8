"""What holds without a desktop. `./run test desktop` has the rest."""

import pytest
from client.support import refused
from harness import refusal

PREDICATE = {"timeout_ms": 1, "regions": [{"region": [0, 0, 1, 1], "sha256": "0" * 64}]}


def test_a_template_without_a_desktop_or_browser_says_so(daemon, ws, key):
    unavailable = (409, "conflict", "computer_use_unavailable")
    assert refusal(ws.request("PUT", "/computer-use", json={"enabled": True})) == unavailable
    assert refusal(ws.request("GET", "/computer")) == unavailable
    body = {"key": key, "template": "minimal", "computer_use": True}
    assert refusal(daemon.api.post("/v1/workspaces/open", json=body)) == unavailable
    assert refusal(daemon.api.put("/v1/templates/minimal/computer-use", json={"enabled": True}))[0] == 403
    assert ws.view()["computer_use"] == {
        "enabled": False,
        "workspace": None,
        "template": False,
        "available": False,
    }
    assert "computer" not in ws.json("POST", "/tool-tokens")["tools"]
    visit = ws.request("POST", "/browser/content", json={"url": "http://localhost"})
    assert (refusal(visit)[2], "chromium" in visit.text) == ("browser_unavailable", True)


@pytest.mark.parametrize(
    ("actions", "options", "said"),
    [
        ([{"action": "dance"}], {}, "left_click"),
        ([{"action": "hold_key", "text": "a"}], {}, "needs duration"),
        ([{"action": "type", "text": "a", "coordinate": [1, 1]}], {}, "takes no coordinate"),
        ([{"action": "key", "text": " "}], {}, "space"),
        ([{"action": "zoom", "region": [5, 5, 5, 9]}], {}, "x0 < x1"),
        ([{"action": "wait", "duration": 300}] * 4, {}, "900 s"),
        ([{"action": "screenshot"}] * 51, {}, "50"),
        ([], {"pixel_predicate": PREDICATE}, "needs a last screenshot"),
        ([], {"pixel_predicate": PREDICATE, "screenshot": True, "settle_ms": 250}, "no settle_ms"),
    ],
)
def test_a_bad_batch_is_explained(client, ws, actions, options, said):
    with refused("validation_failed") as caught:
        client.get(ws.key).computer.act(actions, **options)
    assert said in caught.value.message
