"""What the sweep is asked for, and what it finds for an entry."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Settings:
    samples: int
    seed: int
    dynamic: bool


@dataclass
class Outcome:
    name: str
    samples: int = 0  # compiled, run and compared
    random: int = 0  # those of them that draw random numbers, and are compared in shape and dtype alone
    untraceable: int = 0  # that Dynamo or AOTAutograd cannot take as one graph, whatever the backend
    refused_by_eager: int = 0
    kernels: int = 0
    library_calls: bool = False
    fallbacks: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    @property
    def kind(self):
        if self.failures:
            return "failed"
        if not self.samples:
            return "not run"
        if self.fallbacks:
            return "ATen"
        return "library" if self.library_calls else "kernels" if self.kernels else "views"
