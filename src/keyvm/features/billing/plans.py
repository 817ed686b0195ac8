"""The operator's plans, from a TOML file."""

import hashlib
import os
import tomllib
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, ValidationError

from keyvm.common import spaces
from keyvm.common.errors import invalid_setting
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
    # Allowances are per month. In a plan with seats, they are also per seat.
    allowances: _ByMeter = Field(default_factory=dict)
    # This is the price of each unit past an allowance.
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
    """Load the plans. No file means no limits, but a broken file or link is an error."""
    if not os.path.lexists(path):
        return Plans(plans={UNLIMITED: Plan()})
    try:
        loaded = Plans.model_validate(tomllib.loads(path.read_text("utf-8-sig")))
    except ValidationError as error:
        problems = "; ".join(
            f"{'.'.join(map(str, issue['loc']))}: {issue['msg']}" for issue in error.errors()
        )
        hint = "Correct it. Names are in lower case, and `default` stands above the first [table]."
        raise invalid_setting(f"{path}: {problems}.", hint) from None
    except OSError as error:
        hint = "Make it readable, or remove it to have no limits."
        raise invalid_setting(f"{path} cannot be read: {error.strerror}.", hint) from None
    except (ValueError, RecursionError) as error:
        if odd := spaces.odd_space_in(path.read_text(errors="replace")):
            raise invalid_setting(f"{path}:{odd[0]}: {odd[1]}.", spaces.HINT) from None
        raise invalid_setting(f"{path}: {error}.", "Save it as TOML, in UTF-8.") from None
    if loaded.plans.setdefault(UNLIMITED, Plan()) != Plan():
        raise invalid_setting(f"{path}: the plan {UNLIMITED} is built in.", "Give yours another name.")
    for name, plan in loaded.plans.items():
        if unbounded := plan.overage_usd.keys() - plan.allowances.keys():
            raise invalid_setting(
                f"{path}: {name} has a price for {min(unbounded)}, but no allowance.", "Add one. It may be 0."
            )
    if "default" not in loaded.model_fields_set:
        raise invalid_setting(
            f"{path} has no default, which is the plan of organizations that were given no other.",
            f'Begin it with the line default = "NAME", choosing from: {", ".join(loaded.plans)}.',
        )
    if len(meant := [name for name in loaded.plans if name.lower() == loaded.default.lower()]) == 1:
        loaded.default = meant[0]
    if loaded.default not in loaded.plans:
        raise invalid_setting(
            f"{path}: there is no plan {loaded.default!r}.", f"Choose from: {', '.join(loaded.plans)}."
        )
    return loaded
