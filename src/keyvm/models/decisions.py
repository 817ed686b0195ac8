"""Questions that a model answers by choosing between known options."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from keyvm.models.base import Id, Reply, Request


class Choice(Request):
    value: str = Field(min_length=1, max_length=128)
    description: str = Field(min_length=1, max_length=500)


class Question(Request):
    name: Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]{0,63}$")]
    instructions: str = Field(min_length=1, max_length=2000)
    choices: list[Choice] = Field(min_length=2, max_length=60)

    @model_validator(mode="after")
    def _values_differ(self) -> Self:
        if len({choice.value for choice in self.choices}) < len(self.choices):
            raise ValueError("two choices have the same value")
        return self


class DecisionRequest(Request):
    input: str = Field(min_length=1, max_length=16_000)
    questions: list[Question] = Field(min_length=1, max_length=12)
    cache_seconds: int = Field(0, ge=0, le=86_400, description="Reuse an answer that is at most this old")
    organization_id: Id | None = None
    project_id: Id | None = None

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        if len({question.name for question in self.questions}) < len(self.questions):
            raise ValueError("two questions have the same name")
        return self


class Probability(Reply):
    value: str
    probability: float


class DecisionAnswer(Reply):
    name: str
    choice: str
    confidence: float = Field(description="The probability of the choice")
    probabilities: list[Probability]


class DecisionUsage(Reply):
    input_tokens: int = 0
    cached_tokens: int = 0


class Decisions(Reply):
    answers: list[DecisionAnswer]
    cached: bool = False
    latency_ms: int = 0
    usage: DecisionUsage | None = None
    input_truncated: bool = Field(False, description="The model read only the input's start and end")
