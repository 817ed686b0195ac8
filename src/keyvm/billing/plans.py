"""The operator's plans, from a TOML file."""

import hashlib
import tomllib
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, ValidationError

from keyvm.errors import invalid_setting
from keyvm.models.base import Request
from keyvm.models.usage import WebAddress

UNLIMITED = "unlimited"
_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_ByMeter = dict[
    Annotated[str, Field(pattern="^(cpu_hours|memory_gib_hours|storage_gib_hours|egress_gib)$")], _Amount
]
_Count = Annotated[int, Field(ge=1)]


class SeatTerms(Request):
    price_usd: _Amount
    min: _Count = 1
    max: _Count = 1000


class Plan(Request):
    # In a month, and with seats for each seat.
    allowances: _ByMeter = Field(default_factory=dict)
    # The price of each unit past an allowance.
    overage_usd: _ByMeter = Field(default_factory=dict)
    max_spend_cap_usd: _Amount | None = None
    concurrent_workspaces: _Count | None = None
    requests_per_minute: _Count | None = None
    tool_tokens_per_hour: _Count | None = None
    card_required: bool = False
    seats: SeatTerms | None = None


class Plans(Request):
    format: Literal[1] = 1
    default: str = UNLIMITED
    add_card_url: WebAddress | None = None
    plans: dict[str, Plan] = Field(default_factory=dict)

    @property
    def version(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:12]


def load_plans(path: Path) -> Plans:
    try:
        loaded = Plans.model_validate(tomllib.loads(path.read_text("utf-8-sig")) if path.exists() else {})
    except ValidationError as error:
        problems = "; ".join(
            f"{'.'.join(map(str, issue['loc']))}: {issue['msg']}" for issue in error.errors()
        )
        raise invalid_setting(f"{path}: {problems}.", "Correct it. Names are in lower case.") from None
    except (OSError, ValueError) as error:
        raise invalid_setting(f"{path}: {error}.", "Save it as TOML, in UTF-8.") from None
    if loaded.plans.setdefault(UNLIMITED, Plan()) != Plan():
        raise invalid_setting(f"{path}: the plan {UNLIMITED} is built in.", "Give yours another name.")
    if len(meant := [name for name in loaded.plans if name.lower() == loaded.default.lower()]) == 1:
        loaded.default = meant[0]
    if loaded.default not in loaded.plans:
        raise invalid_setting(
            f"{path}: there is no plan {loaded.default!r}.", f"Choose from: {', '.join(loaded.plans)}."
        )
    for name, plan in loaded.plans.items():
        if unbounded := plan.overage_usd.keys() - plan.allowances.keys():
            raise invalid_setting(
                f"{path}: {name} has a price for {min(unbounded)}, but no allowance.", "Add one. It may be 0."
            )
    return loaded
