"""Suggest valid names in an error message."""

import difflib
from collections.abc import Iterable

_MAX_SUGGESTIONS = 4
_MIN_SIMILARITY = 0.55
_MAX_LISTED_CHOICES = 20


def format_suggestions(name: str, choices: Iterable[str]) -> str:
    """Return a clause that lists the `choices` that resemble `name`, or else the first of them."""
    by_key = {choice.casefold(): choice for choice in choices}
    similar = difflib.get_close_matches(name.casefold(), by_key, _MAX_SUGGESTIONS, _MIN_SIMILARITY)
    listed = ", ".join(f"'{by_key[key]}'" for key in similar or list(by_key)[:_MAX_LISTED_CHOICES])
    if similar:
        return f"did you mean {listed}?"
    return f"there are {listed or 'none'}" + (" and more" if len(by_key) > _MAX_LISTED_CHOICES else "")
