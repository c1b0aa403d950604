"""The cases on which `infer_mapping` is scored: a TensorFlow source, its trace, a correct port and the truth.

case = prepare("unet", cache)  # needs TensorFlow only if the cache lacks it
tf2torch.infer_mapping(case.source, case.model(), trace=case.trace)
"""

from pathlib import Path

from tests.inference.architectures.case import Case, cached_case
from tests.inference.architectures.catalogue import ARCHITECTURES, SCALING

__all__ = ["ARCHITECTURES", "SCALING", "Case", "prepare"]


def prepare(name, cache):
    return cached_case((ARCHITECTURES | SCALING)[name], Path(cache).resolve() / name)
