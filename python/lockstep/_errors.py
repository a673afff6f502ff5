"""The error with which the preparation of a job is refused."""

from collections.abc import Iterable

_MOST_LISTED = 20


class PreparationError(ValueError):
    """A job's model or data cannot be prepared. The message names the cause and the fix."""


def listed(items: Iterable[object], separator: str = ", ") -> str:
    """Joins the first items, and counts the others."""
    texts = [str(item) for item in items]
    rest = [f"and {len(texts) - _MOST_LISTED} more"] if len(texts) > _MOST_LISTED else []
    return separator.join(texts[:_MOST_LISTED] + rest)


def summary(error: BaseException) -> str:
    """Returns the start of a library's error, with its lines joined."""
    return " ".join(str(error).split())[:400] or type(error).__name__
