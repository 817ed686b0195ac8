"""The local model, from the model hub. `-s` shows the figures of docs/decide.md."""

import re
import statistics
import subprocess
import sys
import tomllib
from pathlib import Path

import httpx
import psutil
import pytest
from client.support import client_of, eventually, examples, refused
from harness import kill_and_wait

LABELLED = tomllib.loads(Path(__file__).with_name("labelled.toml").read_text())
FILLERS = {"a", "an", "and", "for", "in", "is", "it", "of", "on", "or", "that", "the", "to", "with"}


def question(name):
    choices = [{"value": value, "description": text} for value, text in LABELLED[name]["choices"].items()]
    return {"name": name, "instructions": LABELLED[name]["instructions"], "choices": choices}


def stems(text):
    return {word[:4] for word in re.findall(r"[a-z]+", text.lower()) if word not in FILLERS}


def overlap_score(name, text, right):
    """The choice that shares most words wins. A tie counts as a guess among those tied."""
    shared = {
        value: len(stems(text) & stems(f"{value} {about}"))
        for value, about in LABELLED[name]["choices"].items()
    }
    best = [value for value in shared if shared[value] == max(shared.values())]
    return (right in best) / len(best)


def test_it_beats_word_overlap(client):
    cases = [(name, *case) for name in LABELLED for case in LABELLED[name]["held_out"]]
    replies = [client.decide(text, [question(name)]) for name, text, _ in cases]
    answers = [reply.answers[0] for reply in replies]
    hits = [answer.choice == case[2] for answer, case in zip(answers, cases, strict=True)]
    sure = [hit for hit, answer in zip(hits, answers, strict=True) if answer.confidence >= 0.8]
    baseline, times = sum(overlap_score(*case) for case in cases), sorted(one.latency_ms for one in replies)
    print(f"\nOf {len(cases)}: the model {sum(hits)}, word overlap {baseline:.1f}")
    print(f"With a confidence of 0.8 or more: {sum(sure)} of {len(sure)}")
    print(f"Median {statistics.median(times)} ms, 95th percentile {times[len(times) * 95 // 100]} ms")
    assert sum(hits) > baseline
    assert statistics.mean(sure) > statistics.mean(hits)
    assert all(abs(sum(one.probability for one in answer.probabilities) - 1) < 1e-4 for answer in answers)


def test_the_manuals_example(client, deciding):
    script = examples("decide.md", "python")[0]
    printed = subprocess.check_output([sys.executable, "-c", script], env=deciding.env, text=True)
    assert printed.startswith("trainer 0.")


def test_a_long_input_keeps_its_end(client):
    text = "We talked about the weather for a while. " * 380 + "Anyway, I need a refund for my invoice."
    reply = client.decide(text, [question("request_kind")])
    print(f"\n{len(text)} characters and 4 choices: {reply.latency_ms} ms")
    assert (reply.answers[0].choice, reply.input_truncated) == ("billing", True)


def rooms(name):
    choices = [{"value": str(number), "description": f"Room {number}"} for number in range(60)]
    return {"name": name, "instructions": "Where is the meeting?", "choices": choices}


def test_sixty_choices(client):
    reply = client.decide("We meet in room 37, on the second floor.", [rooms("room")])
    print(f"\n60 choices: {reply.latency_ms} ms")
    assert reply.answers[0].choice == "37"


def test_the_largest_call_holds_up_nobody_once_its_caller_has_left(client, deciding):
    largest = {"input": "Room 7. " * 2000, "questions": [rooms(f"q{number}") for number in range(12)]}
    with pytest.raises(httpx.ReadTimeout):
        deciding.api.post("/v1/decisions", json=largest, timeout=0.5)
    assert client.decide("Absolutely not.", [question("consent")]).answers[0].choice == "no"


def test_a_model_that_was_killed_starts_again(client, deciding):
    (model,) = (one for one in psutil.Process(deciding.pid).children() if "zero_shot" in str(one.cmdline()))
    print(f"\nIts process has {model.memory_info().rss >> 20} MiB")
    kill_and_wait(model.pid)
    assert client.decide("Yes please.", [question("consent")]).answers[0].choice == "yes"


def test_a_missing_extra_or_model_is_named(new_daemon, with_extra, tmp_path):
    with client_of(new_daemon(KEYVM_DECIDE_MODEL="local")) as bare, refused("model_unavailable") as caught:
        bare.decide("a", [question("consent")])
    assert "keyvm[decide]" in caught.value.hint

    daemon = new_daemon(start=False, KEYVM_DECIDE_MODEL=tmp_path)
    subprocess.run([with_extra, "env"], env=daemon.env, check=True, capture_output=True)
    with client_of(daemon) as client, refused("model_unavailable"):
        client.decide("a", [question("consent")])
    assert eventually(lambda: "the model did not load" in daemon.log, 120)
