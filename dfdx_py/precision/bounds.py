"""Placeholder until the package of this name lands."""

from typing import Any

Proof = Any


def prove(*args: Any) -> Any:
    return None


def probes(*args: Any) -> Any:
    return []
