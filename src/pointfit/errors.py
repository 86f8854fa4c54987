"""The exceptions and findings that pointfit reports, each with its remedy."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice

import numpy as np


class ModelError(ValueError):
    """The model, its data or the request cannot be handled as given."""


class FitError(RuntimeError):
    """No maximum could be certified.

    Attributes
    ----------
    best_point : dict
        The highest point reached, by variable name, on the natural scale. It is not an estimate.
    """

    def __init__(self, message: str, best_point: Mapping[str, np.ndarray] | None = None) -> None:
        super().__init__(message)
        self.best_point = dict(best_point or {})


@dataclass(frozen=True)
class Finding:
    """Something irregular about a fit.

    Attributes
    ----------
    kind : str
        A status such as ``"boundary"``, or a remark that leaves the status alone, such as
        ``"modes"``.
    parameters : tuple of str
        The labels concerned.
    cause, remedy : str
        What happened, and what to do about it.
    direction : dict
        For a flat direction, how much each label changes along it.
    """

    kind: str
    parameters: tuple[str, ...]
    cause: str
    remedy: str
    direction: Mapping[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}"


def listing(items: Iterable[object], most: int = 6) -> str:
    """Join the first few items for a message."""
    first = [str(item) for item in islice(items, most + 1)]
    return ", ".join(first[:most]) + (", ..." if len(first) > most else "")
