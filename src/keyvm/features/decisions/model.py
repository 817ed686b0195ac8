"""The interface between the decision service and a model."""

from typing import Protocol

from keyvm.common.errors import KeyvmError
from keyvm.models.base import Reply
from keyvm.models.decisions import DecisionRequest, DecisionUsage


class Scores(Reply):
    # Each question has a weight for each choice. The weights need not add up to 1.
    weights: list[list[float]]
    usage: DecisionUsage | None = None
    input_truncated: bool = False


class Model(Protocol):
    async def score(self, request: DecisionRequest) -> Scores:
        """Weigh the choices of each question, or raise KeyvmError."""

    async def close(self) -> None: ...


def unavailable(
    why: str, hint: str = "Try again. If it lasts, tell the operator.", seconds: int = 10
) -> KeyvmError:
    return KeyvmError(
        "dependency_unavailable",
        why,
        reason="model_unavailable",
        hint=hint,
        retryable=True,
        details={"retry_after_seconds": seconds},
    )
