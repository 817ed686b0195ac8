"""Changes to a configuration file, whatever its format."""

from collections.abc import Callable
from dataclasses import dataclass

Keys = tuple[str, ...]


@dataclass(frozen=True)
class Put:
    """Give a key this value, making the tables that lead to it."""

    keys: Keys
    value: object


@dataclass(frozen=True)
class Include:
    """Add an item to a list, in place of an earlier form of the item if there is one."""

    keys: Keys
    item: object
    is_earlier_form: Callable[[object], bool] = lambda _: False


Edit = Put | Include


class FormatError(ValueError):
    """A file cannot be read, or has something else where a table or list belongs."""
