"""What the service asks of a model."""

from typing import Protocol

from keyvm.common.errors import KeyvmError
from keyvm.models.base import Reply
from keyvm.models.decisions import DecisionRequest, DecisionUsage


class Scores(Reply):
    # For each question, a weight for each choice. They need not add up to 1.
    weights: list[list[float]]
    usage: DecisionUsage | None = None
    input_truncated: bool = False


class Model(Protocol):
    async def score(self, request: DecisionRequest) -> Scores:
        """Raises KeyvmError."""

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
