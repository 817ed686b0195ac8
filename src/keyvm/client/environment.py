"""Reads environment variables, each of which may begin with KEYVM_ or SHARDFLUX_."""

from collections.abc import Mapping

from keyvm.common.errors import KeyvmError

PREFIXES = ("KEYVM_", "SHARDFLUX_")
_SWITCH = {
    "on": True,
    "1": True,
    "true": True,
    "yes": True,
    "off": False,
    "0": False,
    "false": False,
    "no": False,
}


def invalid_configuration(message: str) -> KeyvmError:
    return KeyvmError("invalid_configuration", message)


class Environment:
    """An empty variable counts as unset. Errors name the variable, never its value, which may be a secret."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._variables = variables

    def spelling(self, *names: str) -> str:
        """Return the name of the variable that decides this setting."""
        spellings = [prefix + name for prefix in PREFIXES for name in names]
        return next((name for name in spellings if self._variables.get(name)), spellings[0])

    def text(self, *names: str) -> str | None:
        return self._variables.get(self.spelling(*names)) or None

    def choice(self, name: str, *choices: str) -> str | None:
        value = self.text(name)
        if value is not None and (value := value.strip().lower()) not in choices:
            raise invalid_configuration(f"{self.spelling(name)} must be one of: {', '.join(choices)}.")
        return value

    def switch(self, name: str, default: bool) -> bool:
        value = self.choice(name, *_SWITCH)
        return default if value is None else _SWITCH[value]

    def seconds(self, name: str, default: float) -> float:
        """Return, in seconds, a time that the variable gives in milliseconds."""
        value = self.text(name)
        if value is None:
            return default
        if not (value.strip().isdecimal() and 1000 <= int(value) <= 3_600_000):
            raise invalid_configuration(f"{self.spelling(name)} must be a whole number from 1000 to 3600000.")
        return int(value) / 1000
