"""What a compilation may assume about symbolic sizes, and the record of what it did assume."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index, Symbol

_TOLERATED_RATIO = 4  # how far a size may drift from its hint before a schedule chosen for it is a poor one


@dataclass
class Facts:
    """Answers questions about symbolic sizes from the call at hand, and records what each answer relies on.

    A compilation is right wherever every recorded condition is at least zero, so those become its guards. `general`
    facts serve all sizes: they record only what correctness needs, and nothing for the sake of speed.
    """

    hints: Mapping[Symbol, int] = field(default_factory=dict)
    general: bool = False
    conditions: list[Index] = field(default_factory=list)

    def scratch(self) -> "Facts":
        """Facts with the same answers, for a trial that must leave no trace."""
        return Facts(self.hints, self.general)

    def hint(self, x: Index) -> int:
        """The current value of `x`, with no guard. It is for a choice that is harmless when the value changes."""
        return ix.evaluate(x, self.hints)

    def at_most(self, a: Index, b: Index) -> bool:
        """Whether `a <= b` now, with a guard that the answer stays so.

        At n = 100, `at_most(n, 128)` records `128 - n`.
        """
        holds = self.hint(a) <= self.hint(b)
        self._require(b - a if holds else a - b - 1)
        return holds

    def fits(self, size: Index, room: int) -> bool:
        """`at_most`, for a shortcut that larger sizes do without. General facts take it only if every size can."""
        return ix.at_most(size, room) if self.general else self.at_most(size, room)

    def estimate(self, x: Index, plenty: int) -> int:
        """The current value of `x`, for choosing a schedule, with a guard that `x` stays within 4 times of it.

        With x = 1000 and plenty = 100_000, the variant serves 250 <= x <= 4000. All sizes past `plenty` get the same
        schedule, so near it the guard has no upper bound. General facts record nothing, and give at least `plenty`.
        """
        value = self.hint(x)
        if self.general and not isinstance(x, int):
            return max(value, plenty)
        self._require(x - min(value, plenty) // _TOLERATED_RATIO)
        if value * _TOLERATED_RATIO < plenty:
            self._require(value * _TOLERATED_RATIO - x)
        return value

    def ceiling(self, x: Index) -> int | None:
        """A constant bound on `x` to size registers by, with a guard that it holds and stays close.

        At x = 1000 it is 1024, and the variant serves 256 <= x <= 1024. General facts have none for a symbolic size.
        """
        if isinstance(x, int):
            return x
        if self.general:
            return None
        bound = max(64, 1 << (self.hint(x) - 1).bit_length())
        self._require(bound - x)
        if bound > 64:
            self._require(x - bound // _TOLERATED_RATIO)
        return bound

    def _require(self, condition: Index) -> None:
        """Record that `condition >= 0`, unless that follows from what is known, and drop the conditions it implies."""
        related = [known for known in self.conditions if ix.symbols(known) == ix.symbols(condition)]
        if not any(ix.at_most(known, condition) for known in (0, *related)):
            for weaker in (known for known in related if ix.at_most(condition, known)):
                self.conditions.remove(weaker)
            self.conditions.append(condition)
