"""`decide` without a model, and with an endpoint on loopback. tests/slow/decide has real models."""

import http.server
import json
import math

import pytest
from client.support import client_of, refused
from harness import refusal
from mcp_servers.workspaces.driver import connect
from resources.egress.servers import serving


def question(name="where", count=3):
    choices = [{"value": f"v{number}", "description": f"Place {number}"} for number in range(count)]
    return {"name": name, "instructions": "Where?", "choices": choices}


def test_without_a_model_it_is_unavailable_and_its_limits_hold(daemon, client):
    with refused("model_unavailable") as caught:
        client.decide(
            "x" * 16_000, [question(f"q{number}", 60) for number in range(12)], cache_seconds=86_400
        )
    assert (caught.value.code, caught.value.retryable) == ("dependency_unavailable", True)
    assert (caught.value.details["retry_after_seconds"], "decide" in client.features()) == (300, False)
    for bad in (
        *({"input": text} for text in ("", "x" * 16_001)),
        *({"questions": [question(count=count)]} for count in (1, 61)),
        {"questions": [question(f"q{number}") for number in range(13)]},
        {"questions": [question(), question()]},
        {"questions": [question() | {"choices": question()["choices"] * 2}]},
        {"cache_seconds": 86_401},
    ):
        response = daemon.api.post("/v1/decisions", json={"input": "a", "questions": [question()]} | bad)
        assert refusal(response)[:2] == (422, "validation_failed")


class Completions(http.server.BaseHTTPRequestHandler):
    """Answers with the server's `odds` by token, or with its `failure`."""

    def log_message(self, *_):
        pass

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers["Authorization"], asked))
        top = [{"token": token, "logprob": math.log(odds)} for token, odds in self.server.odds.items()]
        good = {
            "choices": [{"logprobs": {"content": [{"top_logprobs": top}]}}],
            "usage": {"prompt_tokens": 9},
        }
        status, body = self.server.failure or (200, good)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


@pytest.mark.heavy
def test_an_endpoints_log_probabilities_become_answers(new_daemon):
    with serving(Completions) as model:
        model.odds, model.failure = {"B": 0.4, " B": 0.2, "A": 0.2, "The": 0.1, "b": 0.1}, None
        daemon = new_daemon(
            KEYVM_DECIDE_URL=f"http://127.0.0.1:{model.port}/v1",
            KEYVM_DECIDE_MODEL="small",
            KEYVM_DECIDE_API_KEY="the-operators-key",
        )
        call = {"input": "In the cellar", "questions": [question(), question("which", 60)]}
        with connect(daemon.env) as agent:
            assert "decide" in agent.tools()
            first = agent.call("decide", **call, cache_seconds=60)
            few, many = first["answers"]
            assert (few["name"], few["choice"], few["confidence"]) == ("where", "v1", 0.75)
            assert [one["probability"] for one in few["probabilities"]] == [0.25, 0.75, 0]
            assert many["probabilities"][27] == {"value": "v27", "probability": 0.111111}
            assert (first["cached"], first["usage"]["input_tokens"]) == (False, 18)
            path, key, asked = model.seen[0]
            assert (path, key, asked["model"]) == (
                "/v1/chat/completions",
                "Bearer the-operators-key",
                "small",
            )
            assert "B) v1: Place 1" in asked["messages"][1]["content"]

            model.odds = {"C": 1}
            again = agent.call("decide", **call, cache_seconds=60)
            assert (again["cached"], again["answers"], len(model.seen)) == (True, first["answers"], 2)
            for fresh in (call, call | {"input": "In the attic", "cache_seconds": 60}):
                assert agent.call("decide", **fresh)["answers"][0]["choice"] == "v2"

            model.odds = {"Hmm": 1}
            for model.failure in (
                None,
                (401, {"error": "the-operators-key is wrong"}),
                (200, {"choices": [{}]}),
            ):
                error = agent.error("decide", **call)
                assert (error["reason"], error["retry_after_seconds"]) == ("model_unavailable", 10)
                assert "the-operators-key" not in json.dumps(error) + daemon.log
    with client_of(daemon) as client, refused("model_unavailable"):
        client.decide(**call)
