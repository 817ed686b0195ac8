"""What E2B's messages have in common."""

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

# The SDKs decide by this what a sandbox can do. Later versions promise files' metadata, which keyvm lacks.
ENVD_VERSION = "0.6.1"


class Wire(BaseModel):
    """Fields are named in camel case. An unknown one is refused by name, as something not supported."""

    model_config = ConfigDict(extra="forbid", alias_generator=to_camel, populate_by_name=True)
