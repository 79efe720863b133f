"""What `torch.compiler.save_cache_artifacts` collects, and where `load_cache_artifacts` puts it.

torch refuses a whole bundle if it holds a type of artifact that nobody has registered, and a process may load one
before it imports us. So ours go as AOTAutograd's, which are bytes under a key.
"""

import sys
from pathlib import Path

from torch.compiler._cache import CacheArtifactManager

_OWNER = "torch._functorch._aot_autograd.autograd_cache"  # slow to import, and `torch.compile` has done so


def record(key: str, content: bytes) -> None:
    if _OWNER in sys.modules:
        CacheArtifactManager.record_artifact("aot_autograd", key, content)


def loaded_files(key: str) -> list[Path]:
    """The files that hold what was recorded under this key, in another process."""
    if _OWNER not in sys.modules:
        return []
    return list(Path(sys.modules[_OWNER].AOTAutogradCache._get_tmp_dir(), key).glob("[!.]*"))
