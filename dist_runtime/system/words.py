"""Phrases that many messages need."""

import difflib
from collections.abc import Iterable


def count_of(number: int, noun: str) -> str:
    """A number with its noun, as in "2 GPUs"."""
    return f"{number} {noun}{'' if number == 1 else 's'}"


def first_few(names: Iterable[str], most: int) -> str:
    """At most so many of the names, as in "a, b, ..."."""
    listed = list(names)
    return ", ".join(listed if len(listed) <= most else [*listed[:most], "..."])


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """A question about the nearest known name, with a space after it. Empty if none is near."""
    return "".join(f"Did you mean {name}? " for name in difflib.get_close_matches(typed, known, n=1))


def nearest(word: str, known: Iterable[str]) -> str:
    """Up to ten of the known words, the most like this one first."""
    return ", ".join(difflib.get_close_matches(word, known, n=10, cutoff=0))
