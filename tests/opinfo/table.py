"""The generated half of docs/ops.md."""

from collections import defaultdict

import torch

from tests.opinfo.exclusions import NOT_COMPARED, NOT_RUN

MARKER = "<!-- The rest is written by `python -m tests.opinfo --table docs/ops.md`. -->"

_KINDS = {
    "kernels": "Wholly in generated kernels",
    "views": "Views and allocations, which need no kernel",
    "library": "Library calls, with the rest in generated kernels",
    "partly": "Fused in some forms, or only in forward",
    "ATen": "On ATen, since the op has no rule",
    "not run": "Not run",
    "failed": "Wrong value or crash",
}
_FAMILIES = ("nn.functional.", "special.", "linalg.", "masked.", "fft.", "signal.windows.")


def write_table(path, outcomes, settings):
    by_kind = {kind: [outcome for outcome in outcomes if outcome.kind == kind] for kind in _KINDS}
    place = torch.cuda.get_device_name() if torch.cuda.is_available() else "the emulator"
    lines = [
        f"Measured with torch {torch.__version__.partition('+')[0]} on {place}: "
        f"{sum(outcome.samples for outcome in outcomes):,} samples of {len(outcomes)} entries, "
        f"at most {settings.samples} of an entry in float32 and {max(settings.samples // 2, 1)} in each other dtype.",
        "",
        "| Outcome | Entries |",
        "|---|---:|",
        *(f"| {title} | {len(by_kind[kind])} |" for kind, title in _KINDS.items()),
    ]
    for kind, title in _KINDS.items():
        if by_kind[kind] and kind == "partly":
            lines += ["", f"### {title}", "", "| Entries | What stays on ATen, and why |", "|---|---|"]
            lines += [f"| {', '.join(names)} | {why} |" for why, names in _by_reasons(by_kind[kind]).items()]
        elif by_kind[kind] and kind != "not run":
            lines += ["", f"### {title}", "", *_by_family(outcome.name for outcome in by_kind[kind])]
    lines += ["", "### Exclusions", "", "| What is left out, and why | Entries |", "|---|---|"]
    lines += [f"| {reason} | {', '.join(sorted(names))} |" for reason, names in _exclusions(outcomes).items()]
    introduction = path.read_text().partition(MARKER)[0] if path.exists() else ""
    path.write_text("\n".join([introduction + MARKER, "", *lines, ""]).replace("__", r"\_\_"))


def _by_family(names):
    families = defaultdict(list)
    for name in sorted(names):
        family = next((family for family in _FAMILIES if name.startswith(family)), "")
        families[family].append(name.removeprefix(family))
    return [f"- **torch.{family}** {', '.join(members)}" for family, members in sorted(families.items())]


def _by_reasons(outcomes):
    groups = defaultdict(list)
    for outcome in sorted(outcomes, key=lambda outcome: outcome.name):
        groups["<br>".join(outcome.reasons)].append(outcome.name)
    return groups


def _exclusions(outcomes):
    reasons = defaultdict(list)
    for outcome in outcomes:
        for reason in _reasons(outcome):
            reasons[reason].append(outcome.name)
    return dict(sorted(reasons.items()))


def _reasons(outcome):
    extent = "Some samples" if outcome.samples else "The entry"
    if outcome.name in NOT_RUN:
        yield f"The entry: {NOT_RUN[outcome.name]}"
    elif not (outcome.samples or outcome.untraceable or outcome.refused_by_eager or outcome.failures):
        yield "The entry: it has no sample for this device in these dtypes and sizes"
    if outcome.name in NOT_COMPARED:
        yield f"Values: {NOT_COMPARED[outcome.name]}"
    if outcome.random:
        yield "Values, in samples that draw random numbers: each device has its own generator"
    if outcome.untraceable:
        yield f"{extent}: PyTorch cannot compile it as one graph, with `aot_eager` either"
    if outcome.refused_by_eager:
        yield f"{extent}: eager raises, forward or backward"
