"""What a plan decides: for each module, whether its storage, operands and results are wide."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from dfdx_py.errors import ArgumentError
from dfdx_py.precision.formats import Format

Kind = Literal["storage", "operands", "results", "inputs"]
OF_A_MODULE: tuple[Kind, ...] = "storage", "operands", "results"

Choice = tuple[Kind, str]
"""Something that is wide. The name is a module's path, a tensor's for storage, or an input's."""


class Extent(NamedTuple):
    """The largest magnitudes that one module's own ops take and give."""

    operands: float = 0
    results: float = 0

    def including(self, other: Extent) -> Extent:
        return Extent(max(self.operands, other.operands), max(self.results, other.results))


def whole(paths: Iterable[str]) -> frozenset[Choice]:
    """The choices that make these modules wide in every respect."""
    return frozenset((kind, path) for path in paths for kind in OF_A_MODULE)


@dataclass(frozen=True)
class Choices:
    """Everything is `narrow`, except what `chosen` lists."""

    narrow: Format
    wide: Format
    chosen: frozenset[Choice] = frozenset()

    def format(self, kind: Kind, name: str) -> Format:
        return self.wide if (kind, name) in self.chosen else self.narrow

    def storage(self, path: str, tensor: str) -> Format:
        """The format of the parameter or buffer `tensor` of the module at `path`."""
        is_named = ("storage", f"{path}.{tensor}" if path else tensor) in self.chosen
        return self.wide if is_named else self.format("storage", path)

    def names(self, kind: Kind) -> set[str]:
        return {name for each, name in self.chosen if each == kind}

    def plus(self, more: Iterable[Choice]) -> Choices:
        return replace(self, chosen=self.chosen.union(more))

    def check_names(
        self,
        op: str,
        title: str,
        modules: Collection[str],
        tensors: Collection[str],
        takes: Collection[str] | None,
    ) -> None:
        """Refuses a name that the model lacks. `takes` is None if it takes inputs of any name."""
        unknown = {
            ("input" if kind == "inputs" else "module", name)
            for kind, name in self.chosen
            if not (
                (takes is None or name in takes)
                if kind == "inputs"
                else name in modules or (kind == "storage" and name in tensors)
            )
        }
        if unknown:
            listed = ", ".join(f"{what} {name!r}" for what, name in sorted(unknown))
            raise ArgumentError(
                f"{op}: this {title} has no {listed}. The plan was made for another model."
            )
