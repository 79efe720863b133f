"""What the sweep is asked for, and what it finds for an entry."""

from dataclasses import dataclass, field

DTYPES = ["float32", "bfloat16", "int64", "bool", "complex64"]


@dataclass(frozen=True)
class Settings:
    samples: int
    seed: int
    dynamic: bool
    dtypes: list[str]


@dataclass
class Outcome:
    name: str
    samples: int = 0  # compiled, run and compared
    random: int = 0  # those of them that draw random numbers, and are compared in shape and dtype alone
    untraceable: int = 0  # that Dynamo or AOTAutograd cannot take as one graph, whatever the backend
    refused_by_eager: int = 0
    kernels: int = 0
    library_calls: bool = False
    fallbacks: dict[str, list[str]] = field(default_factory=dict)  # each op that stayed on ATen, and the reasons
    lacks_rule: bool = False  # whether the forward has an op without a rule
    failures: list[str] = field(default_factory=list)

    @property
    def reasons(self):
        return [f"`{op}`: {reason}" for op, reasons in sorted(self.fallbacks.items()) for reason in reasons]

    @property
    def kind(self):
        if self.failures:
            return "failed"
        if not self.samples:
            return "not run"
        if self.fallbacks:
            return "ATen" if self.lacks_rule else "partly"
        return "library" if self.library_calls else "kernels" if self.kernels else "views"
