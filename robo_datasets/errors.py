"""The errors that a user can act on, and the phrases that they share."""

import difflib
import importlib
from collections.abc import Iterable, Sequence
from types import ModuleType


class Error(ValueError):
    """A fault in the input or the request. The message says where, what was found and what to do."""


class SetupError(Error):
    """A fault of the request, machine or network, not of one episode: `skip_bad` never passes over it."""


def unknown(kind: str, name: str, known: Iterable[str], *, where: str = "") -> SetupError:
    """Returns the error for a name that does not exist, offering the nearest ones."""
    known = list(known)
    nearest = difflib.get_close_matches(name, known, n=3, cutoff=0.5)
    nearest = nearest or [candidate for candidate in known if name.lower() in candidate.lower()][:3]
    hint = f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""
    place = f" in {where}" if where else ""
    return SetupError(f"No {kind} {name!r}{place}.{hint} Available: {listed(known, most=30) or 'none'}.")


def listed(items: Sequence[object], *, total: int | None = None, most: int = 8) -> str:
    """Joins the first few items, and counts the rest of `total`."""
    shown = items[:most]
    rest = (len(items) if total is None else total) - len(shown)
    return ", ".join(map(str, shown)) + (f" and {rest:,} more" if rest > 0 else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def describe(error: BaseException) -> str:
    """Returns an exception's message, with its type unless it is one of ours."""
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


def import_extra(module: str, *, extra: str) -> ModuleType:
    """Imports an optional dependency, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SetupError(
            f'This needs the [{extra}] extra ({error}). In the robo_datasets checkout, run: pip install ".[{extra}]"'
        ) from error
