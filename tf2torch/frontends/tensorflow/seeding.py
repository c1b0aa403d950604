"""Make up the first input: sizes that the model accepts, and values to fit."""

from itertools import product

import numpy as np

from tf2torch.common.errors import Tf2TorchError
from tf2torch.frontends.probes.domains import Domain
from tf2torch.frontends.probes.search import Inputs
from tf2torch.importers.tensorflow.program import Input

_BATCHES = (2, 1)  # many an export calls its batch free, and works only for one
_SIDES_AND_LENGTHS = ((32, 12), (128, 12), (224, 12), (32, 128), (128, 128), (224, 128))


def shapes_to_try(signature: list[Input] | None) -> list[list[Input]]:
    if signature is None:
        raise Tf2TorchError(
            "The model does not say what input it takes. Pass --input-shape, such as 1,64,64,3, or --input FILE."
        )
    if unranked := [wanted.name for wanted in signature if wanted.shape is None]:
        raise Tf2TorchError(
            f"The model does not give the shape of its input {unranked[0]}. Pass --input-shape, once for each of "
            f"{', '.join(wanted.name for wanted in signature)}; or --input FILE."
        )
    sizes = product(_BATCHES, _SIDES_AND_LENGTHS)
    tries = [tuple(_filled(wanted, batch, *others) for wanted in signature) for batch, others in sizes]
    for factor in (2, 3, 4):  # a second image is often the first at a higher resolution
        tries.append(tuple(_filled(wanted, 1, 32 * (factor if at else 1), 12) for at, wanted in enumerate(signature)))
    return [list(inputs) for inputs in dict.fromkeys(tries)]


def _filled(wanted: Input, batch: int, side: int, length: int) -> Input:
    shape = wanted.shape or ()
    free = [batch, *[side if len(shape) >= 4 else length] * len(shape)]
    return wanted._replace(shape=tuple(free[axis] if size is None else size for axis, size in enumerate(shape)))


def seeded_inputs(domains: list[Domain], seed: int) -> Inputs:
    rng = np.random.default_rng(seed)
    return {domain.name: domain.draw(rng, domain.shape) for domain in domains}


def notes_on(domains: list[Domain]) -> list[str]:
    """What was guessed."""
    notes = []
    for domain in domains:
        if domain.kind == "flag":
            notes.append(f"The flag {domain.name} was set to False.")
        elif domain.kind == "integers":
            notes.append(f"The integer input {domain.name} was filled with 1 and 2. Pass --input for others.")
        elif domain.is_bounded:
            notes.append(f"The input {domain.name} was drawn between 0 and 1, since other values gave NaN.")
    return notes
