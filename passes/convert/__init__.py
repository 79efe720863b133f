"""From ATen nodes to the IR. `rules/` says what each op means, and `Converter` applies that to a segment."""

from fx_fuser.passes.convert import rules  # noqa: F401  (importing the rules registers them)
from fx_fuser.passes.convert.converter import Converter
from fx_fuser.passes.convert.registry import has_rule, is_view, rule_targets
from fx_fuser.passes.convert.translator import Conversion

__all__ = ["Conversion", "Converter", "has_rule", "is_view", "rule_targets"]
