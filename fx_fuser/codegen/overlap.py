"""How far a kernel may overlap its neighbours in the stream, by programmatic dependent launch."""

from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True, slots=True)
class Overlap:
    """What is known of the launches around some kernels. The default assumes nothing.

    Every kernel of ours waits for its predecessor before it touches what that may write. It lets its successor start
    early only if `releases`: the successor is known to wait as well, which a custom op's kernel may not.

    It may load the `settled` inputs, which nothing in the graph writes, even before its wait. That needs it to be
    `shielded`: since anything unknown ran, one of our kernels has waited and only then released its successor.
    """

    releases: bool = False
    shielded: bool = False
    settled: frozenset[int] = frozenset()

    def __and__(self, other: Self) -> "Overlap":
        """What holds in both places."""
        return Overlap(self.releases and other.releases, self.shielded and other.shielded, self.settled & other.settled)

    def within(self, follows_kernel: bool, is_last: bool) -> Self:
        """The same for one of several launches, each of which is ours or the library's."""
        return replace(self, releases=self.releases or not is_last, shielded=self.shielded or follows_kernel)
