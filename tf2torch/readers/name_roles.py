"""Tell weights from training state where there is no object graph: by how keys relate, then by name.

A weight mistaken for state would be left behind, while state mistaken for a weight only asks for an
`ignore` line. So a tensor is a weight unless there is good evidence that it is not.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable

from tf2torch.checkpoint import Role, Tensor
from tf2torch.common.errors import SourceError
from tf2torch.common.text import some

_OPTIMIZER = (
    r"\w*(adam|adamw|adamax|nadam|adagrad|adadelta|adafactor|rmsprop|ftrl|lamb|lars|sgd|yogi)"
    r"(w|weightdecay|da)?(_?optimizer)?(_\d+)?"
)
_KNOWN_OPTIMIZER = re.compile(_OPTIMIZER, re.IGNORECASE)
_KNOWN_SLOT = re.compile(rf"{_OPTIMIZER}(_[mv]|_vhat)?(_\d+)?|momentum(_\d+)?|accum(ulator)?", re.IGNORECASE)
_AVERAGE = re.compile(r"(ExponentialMovingAverage|MovingAverage|EMA|average|avg|shadow)(_\d+)?", re.IGNORECASE)
_SHADOW_OF_ABSENT_WEIGHT = re.compile(r"(.+)/(ExponentialMovingAverage)")
_OBJECT_SLOT = re.compile(r"(.+)/\.OPTIMIZER_SLOT/.*/([^/]+)")
_ADAFACTOR_SLOT = re.compile(r"(.+)_(slot_(?:v|vr|vc|m))")
_PARTITION = re.compile(
    r"p?a?r?t?_\d+"  # TensorFlow cuts `part_0` short under some scopes
)
_COUNTER = re.compile(
    r"_?(global_)?(step|steps|epoch|epochs|iter|iteration|iterations)(_\d+)?|save_counter|local_step(_\d+)?"
    r"|good_steps|bad_steps|_?(train|test|predict)_counter"
)
_OPTIMIZER_SCALAR = re.compile(r"beta[12]_power(_\d+)?|_?learning_rate|lr|(current_)?loss_scale")
# Unrolled solvers, learned quantisers and meta-learners train step sizes under these names.
_MAY_BE_TRAINED = re.compile(r"_?(steps?|iter|iterations?|lr|learning_rate)(_\d+)?")
_UNNAMED_SLOT = re.compile(
    rf"training(_\d+)?/{_OPTIMIZER}/(Variable|m|v|vhat|moment|accumulator)(_\d+)*", re.IGNORECASE
)
_BIASED = re.compile(r".+/biased(_\d+)?")
# Every path that the patterns for whole paths match has one of these. Most weights have none, which is quick to see.
_MARK_OF_STATE = re.compile(r"/\.OPTIMIZER_SLOT/|_slot_|/biased|/ExponentialMovingAverage|^(?i:training)")


def _is_weight_name(name: str) -> bool:
    from tf2torch.recipes import RECIPES  # few files get this far, and the others start sooner without it

    return name in ("mask", "delta") or any(name in recipe.spellings for recipe in RECIPES.values())


def _is_average_slot(name: str) -> bool:
    return _AVERAGE.fullmatch(name) is not None


def role_of_lone_tensor(tensor: Tensor) -> Role:
    """The role of a tensor that nothing ties to an optimizer or to another tensor."""
    if not tensor.dtype.itemsize:
        return "other"
    names = tensor.path.rpartition("/")[2], tensor.name.rpartition("/")[2]
    if tensor.shape in ((), (1,)):
        if any(_COUNTER.fullmatch(name) for name in names):
            return "state"
        if _OPTIMIZER_SCALAR.fullmatch(names[0]):
            return "optimizer"
    if tensor.dtype.kind == "int" and names[1].startswith("seed_generator_state"):
        return "state"
    return "weight"


def _may_be_trained(tensor: Tensor) -> bool:
    name = (tensor.name or tensor.path).rpartition("/")[2]
    names = (tensor.path.rpartition("/")[2], name)
    return tensor.dtype.kind == "float" and tensor.size == 1 and any(map(_MAY_BE_TRAINED.fullmatch, names))


def role_of_model_variable(tensor: Tensor) -> Role:
    """The role of a variable that the file shows to be the model's, and so no optimizer's."""
    return "weight" if _may_be_trained(tensor) else role_of_lone_tensor(tensor)


def review_scalars(guessed: Iterable[Tensor], tensors: list[Tensor], trained: Collection[Tensor | None]) -> list[str]:
    """Check each role that was `guessed` from a name against the rest of the file. Returns a note on those unproved.

    `trained` are the variables that the file lists as trained, or has slots for.
    """
    doubtful = []
    for tensor in guessed:
        if tensor in trained and tensor.dtype.kind == "float":
            tensor.role = "weight"
        elif _may_be_trained(tensor):
            doubtful.append(tensor)
    weights = [tensor for tensor in tensors if tensor.role == "weight"] if doubtful else []
    holders = {_scope(weight.path) for weight in weights}
    layers = holders - {holder[: slash.start()] for holder in holders for slash in re.finditer("/", holder)} - {""}
    trained_layers = {_scope(weight.path) for weight in weights if weight in trained}
    for tensor in doubtful:
        in_a_layer = _scope(tensor.path) in layers and _scope(tensor.path) not in trained_layers
        if in_a_layer or (tensor.role == "state" and _is_fractional(tensor)):
            tensor.role = "weight"
    unproved = [tensor.path for tensor in doubtful if tensor.role != "weight"]
    if not unproved or trained_layers:  # what the optimizer trained is known, and these are not among it
        return []
    return [f"Took {some(unproved)} for training state by name alone. If they are weights, name them in the mapping."]


def _scope(path: str) -> str:
    return path.rpartition("/")[0]


def _is_fractional(counter: Tensor) -> bool:
    try:
        return not float(counter.read().item()).is_integer()
    except SourceError:
        return False  # the damage is reported if the tensor is asked for


def assign_roles_by_name(tensors: list[Tensor]) -> list[str]:
    """Returns a note on each role that rests on weak evidence."""
    by_path = {tensor.path: tensor for tensor in tensors}
    by_name = []
    suspects: list[tuple[Tensor, Tensor, str]] = []
    for tensor in tensors:
        tensor.role = role_of_lone_tensor(tensor)
        if tensor.role != "weight":
            by_name.append(tensor)
            continue
        if not _MARK_OF_STATE.search(tensor.path):
            if extension := _extends(tensor, by_path):
                suspects.append((tensor, *extension))
            continue
        found = _OBJECT_SLOT.fullmatch(tensor.path) or _ADAFACTOR_SLOT.fullmatch(tensor.path)
        if found and (found[1] in by_path or found.re is _OBJECT_SLOT):
            mark_slot(tensor, found[1], found[2])
        elif _BIASED.fullmatch(tensor.path) and f"{_scope(tensor.path)}/local_step" in by_path:
            tensor.role = "state"  # what a zero-debiased moving average is computed from
        elif extension := _extends(tensor, by_path):
            suspects.append((tensor, *extension))
        elif found := _SHADOW_OF_ABSENT_WEIGHT.fullmatch(tensor.path):
            mark_slot(tensor, found[1], found[2])
        elif _UNNAMED_SLOT.fullmatch(tensor.path):  # standalone Keras does not name a slot after its weight
            tensor.role = "optimizer"

    # An optimizer gives the same slot to each variable, so an unknown name counts once it recurs.
    uses = Counter(slot for tensor, owner, slot in suspects if tensor.shape == owner.shape)
    guessed = []
    for tensor, owner, slot in suspects:
        known = _KNOWN_SLOT.fullmatch(slot) or _is_average_slot(slot) or _optimizer_scope(tensor.path)
        recurs = uses[slot] > 1 and not slot.isdigit()
        if tensor.shape == owner.shape and (known or (recurs and not _is_weight_name(slot.lower()))):
            mark_slot(tensor, owner.path, slot)
            if not known:
                guessed.append(tensor)

    trained = {by_path.get(tensor.owner) for tensor in tensors if tensor.role == "optimizer" and tensor.owner}
    scopes = {t.path[: t.path.find(t.owner)] for t in tensors if t.role == "optimizer" and t.owner} - {""}
    optimizers_own = set()
    for tensor in tensors:
        if tensor.role in ("weight", "state", "optimizer") and not tensor.shape and tensor not in trained:
            scope = _scope(tensor.path)
            if scope + "/" in scopes or _KNOWN_OPTIMIZER.fullmatch(scope.rpartition("/")[2]):
                tensor.role = "optimizer"
                optimizers_own.add(tensor)
    notes = review_scalars((tensor for tensor in by_name if tensor not in optimizers_own), tensors, trained)
    for tensor in tensors:
        if tensor.role == "ema" and tensor.owner in by_path and by_path[tensor.owner].role != "weight":
            tensor.role = by_path[tensor.owner].role
    if guessed:
        notes.append(
            f"Took {some(tensor.path for tensor in guessed)} for optimizer state, since these endings recur on "
            "variables of the same shape. If they are weights, name them in the mapping."
        )
    return notes


def mark_slot(tensor: Tensor, owner: str, slot: str) -> None:
    tensor.role = "ema" if _is_average_slot(slot) else "optimizer"
    tensor.owner, tensor.slot = owner, slot


def _optimizer_scope(path: str) -> bool:
    return any(_KNOWN_OPTIMIZER.fullmatch(scope) for scope in path.split("/")[:2])


def _extends(tensor: Tensor, by_path: dict[str, Tensor]) -> tuple[Tensor, str] | None:
    """The variable and the slot's name, for a key of the form `[SCOPE/]VARIABLE[/part_0]/SLOT`."""
    scopes, _, slot = tensor.path.rpartition("/")
    above, _, last = scopes.rpartition("/")
    for ending in (scopes, above) if _PARTITION.fullmatch(last) else (scopes,):
        while ending:
            if owner := by_path.get(ending):
                return owner, slot
            ending = ending.partition("/")[2]
    return None
