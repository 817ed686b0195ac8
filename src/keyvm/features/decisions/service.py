"""Decisions: the model that the operator chose, a cache, and limits."""

import asyncio
import hashlib
import time

from cachetools import LRUCache

from keyvm.common.settings import DaemonSettings
from keyvm.features.accounts.throttle import Rate, Throttle
from keyvm.features.decisions.endpoint import Endpoint
from keyvm.features.decisions.local import DEFAULT_MODEL, LocalModel
from keyvm.features.decisions.model import Model, unavailable
from keyvm.models.decisions import DecisionAnswer, DecisionRequest, Decisions, Probability, Question

_OF_AN_ORGANIZATION = Rate(120, 60)
_MOST_CACHED = 500
_LONGEST_SECONDS = 100


def _choose_model(settings: DaemonSettings) -> Model | None:
    if not (name := settings.decide_model):
        return None
    if settings.decide_url:
        key = settings.decide_api_key
        return Endpoint(settings.decide_url, name, key.get_secret_value() if key else None)
    return LocalModel(DEFAULT_MODEL if name == "local" else name)


def _answer(question: Question, weights: list[float]) -> DecisionAnswer:
    probabilities = [
        Probability(value=choice.value, probability=round(weight / sum(weights), 6))
        for choice, weight in zip(question.choices, weights, strict=True)
    ]
    best = max(probabilities, key=lambda one: one.probability)
    return DecisionAnswer(
        name=question.name, choice=best.value, confidence=best.probability, probabilities=probabilities
    )


class Decider:
    def __init__(self, settings: DaemonSettings, throttle: Throttle) -> None:
        self._model = _choose_model(settings)
        self._throttle = throttle
        self._cache = LRUCache[tuple[str, bytes], tuple[float, Decisions]](_MOST_CACHED)

    @property
    def has_model(self) -> bool:
        return self._model is not None

    async def _ask_model(self, organization_id: str, request: DecisionRequest) -> Decisions:
        if not self._model:
            raise unavailable(
                "This server has no decision model.", "The operator sets KEYVM_DECIDE_MODEL.", 300
            )
        self._throttle.admit("decisions", (("decide", organization_id), _OF_AN_ORGANIZATION))
        try:
            async with asyncio.timeout(_LONGEST_SECONDS):
                scores = await self._model.score(request)
        except TimeoutError:
            message = f"The model has not answered within {_LONGEST_SECONDS} s."
            raise unavailable(message, "Try again, with fewer choices if you can.", 60) from None
        answers = list(map(_answer, request.questions, scores.weights))
        return Decisions(answers=answers, usage=scores.usage, input_truncated=scores.input_truncated)

    async def decide(
        self, organization_id: str, project_id: str | None, request: DecisionRequest
    ) -> Decisions:
        began = time.monotonic()
        # A cache hit reveals that someone has asked the same, so projects do not share entries.
        asked = request.model_dump_json(include={"input", "questions"})
        key = project_id or organization_id, hashlib.sha256(asked.encode()).digest()
        if (kept := self._cache.get(key)) and began - kept[0] < request.cache_seconds:
            result = kept[1].model_copy(update={"cached": True, "usage": None})
        else:
            result = await self._ask_model(organization_id, request)
            if request.cache_seconds:
                self._cache[key] = time.monotonic(), result
        return result.model_copy(update={"latency_ms": round((time.monotonic() - began) * 1000)})

    async def close(self) -> None:
        if self._model:
            await self._model.close()
