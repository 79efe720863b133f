"""The log that `TORCH_LOGS=output_code` turns on."""

from torch._logging import getArtifactLogger

output_code = getArtifactLogger("torch._inductor.codecache", "output_code")  # it must lie under a log of torch's
