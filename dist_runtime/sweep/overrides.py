"""What a run's overrides mean, by Hydra's grammar. Hydra is imported only when that is asked."""

import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from dist_runtime.errors import UsageError

if TYPE_CHECKING:
    from hydra.core.override_parser.types import Override

_MOST_CHOICES = 100_000


def key_of(override: str) -> str:
    """The key, without the marks that add or delete it."""
    return override.partition("=")[0].lstrip("+~")


def as_texts(overrides: Iterable[str]) -> dict[str, str]:
    """Each override's value as it was written, by its key. Of two for one key, the later counts."""
    return {key.lstrip("+"): value for key, _, value in (text.partition("=") for text in overrides)}


def as_values(overrides: Iterable[str]) -> dict[str, Any]:
    """Each override's value as a number, a text, a list and so on, by its key."""
    return {key: _value(text) for key, text in as_texts(overrides).items()}


def point(overrides: Iterable[str]) -> frozenset[tuple[str, object]]:
    """Something that is equal for overrides that mean the same, such as `1e-3` and `0.001`, in any order."""
    return frozenset((key, meaning(value)) for key, value in as_values(overrides).items())


def meaning(value: object) -> object:
    """A hashable value that is equal for equal numbers, and tells `true` from 1."""
    if isinstance(value, dict):
        return frozenset((key, meaning(each)) for key, each in value.items())
    if isinstance(value, list):
        return tuple(map(meaning, value))
    return (type(value), repr(value)) if isinstance(value, bool) or value != value else value


def varying_keys(texts: Sequence[dict[str, str]]) -> list[str]:
    """The keys in which these runs differ."""
    keys = dict.fromkeys(key for each in texts for key in each)
    return [key for key in keys if len({each.get(key) for each in texts}) > 1]


def parse(text: str) -> "Override":
    """Raises UsageError for what is no override."""
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    try:
        return OverridesParser.create().parse_override(text)
    except (HydraException, RecursionError) as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(
            f"{text} is no key with a value: {reason}. Write it as on Hydra's command line."
        ) from None


def choices(text: str) -> list[Any]:
    """The values of an override that may sweep, such as `lr=0.1,0.2` or `seed=range(4)`."""
    override = parse(text)
    if not override.is_sweep_override():
        return [plain(override.value())]
    if not override.is_discrete_sweep() or "glob(" in text:
        raise UsageError(f"{text} does not list values. Give them with commas between, or as a range().")
    values = list(itertools.islice(override.sweep_iterator(), _MOST_CHOICES + 1))
    if len(values) > _MOST_CHOICES:
        raise UsageError(f"{text} has more than {_MOST_CHOICES:,} values. Give fewer.")
    return list(map(plain, values))


def plain(value: Any) -> Any:
    """A parsed value without Hydra's marks for quoted texts."""
    if isinstance(value, dict):
        return {plain(key): plain(each) for key, each in value.items()}
    return [plain(each) for each in value] if isinstance(value, list) else getattr(value, "text", value)


@functools.cache
def _value(text: str) -> Any:
    # Hydra's parser takes a millisecond, and a sweep may have thousands of numbers.
    if re.fullmatch(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?(e-?[0-9]+)?", text):
        return float(text) if "." in text or "e" in text else int(text)
    try:
        override = parse(f"key={text}")
    except UsageError:
        return text
    return text if override.is_sweep_override() else plain(override.value())
