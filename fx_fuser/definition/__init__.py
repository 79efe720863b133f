"""nvFuser's `FusionDefinition`, as a second way into the same IR, plan and schedulers.

A definition is a list of statements. Each is run once as it is written, on unknown sizes, so that a mistake raises at
its own line. All are run again for each new set of input layouts, which gives the fusions that serve those inputs.
"""

from fx_fuser.definition.cache import LRUCache, LruFusionCache
from fx_fuser.definition.fusion_definition import FusionDefinition
from fx_fuser.definition.handles import Scalar, Tensor, Vector
from fx_fuser.script.datatype import DataType

__all__ = ["DataType", "FusionDefinition", "LRUCache", "LruFusionCache", "Scalar", "Tensor", "Vector"]
