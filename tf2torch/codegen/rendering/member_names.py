"""Name classes and attributes after the model's own layers, or else after what they do."""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from os.path import commonprefix

from tf2torch.codegen.rendering.tree import Block, BlockClass, Chain, Tree, module_class
from tf2torch.codegen.syntax import identifier, source
from tf2torch.codegen.translation import Member

# nn.Module has these already.
MODULE_ATTRIBUTES = """
add_module apply bfloat16 buffers call_super_init children compile cpu cuda double dump_patches eval extra_repr float
forward get_buffer get_extra_state get_parameter get_submodule half ipu load_state_dict modules mtia named_buffers
named_children named_modules named_parameters parameters register_buffer register_module register_parameter
requires_grad_ reset_state set_extra_state set_submodule share_memory state_dict to to_empty train training type xpu
zero_grad
""".split()  # noqa: SIM905
_ROLES = {
    r"BatchNorm": "bn",
    r"Norm": "norm",
    r"Conv": "conv",
    r"Pool": "pool",
    r"Pad": "pad",
    r"Dropout": "dropout",
    r"Attention": "attention",
}
# The names that Keras and TensorFlow give when the user gives none.
_AUTOMATIC = re.compile(
    r"((\w+_)?conv\dd(_transpose)?|conv|dense|\w*normalization|\w*batch_norm\w*|\w*pool\w*|zero_padding\w*|\w*dropout\w*|p_re_lu"
    r"|multi_head_attention|fully_connected|sequential|functional|model|layer|block|variable|const)(_\d+)?"
)


@dataclass
class Naming:
    classes: dict[BlockClass, str] = field(default_factory=dict)
    attributes: dict[Member, str] = field(default_factory=dict)
    keys: dict[Member, str] = field(default_factory=dict)  # in the state dict


def name_members(tree: Tree, taken: Collection[str]) -> Naming:
    naming = Naming()
    for cls in tree.classes:
        used = {*taken, *naming.classes.values(), "Tensor", "Path"}
        own, role = _scope_name(tree, cls), _what_it_does(tree, cls.instances[0])
        choices = (own or role, role, *(f"{own or role}{number}" for number in range(2, len(used) + 2)))
        naming.classes[cls] = next(name for name in choices if name not in used)
    members = tree.members_of(tree.root)
    names = _distinct([_own_name(tree, member, "") or _role(member, naming) for member in members])
    naming.attributes |= dict(zip(members, names, strict=True))
    for cls in tree.classes:
        slots = list(zip(*(tree.children(block) for block in cls.instances), strict=True))
        names = _distinct([_slot_name(tree, cls, slot) or _role(slot[0], naming) for slot in slots])
        naming.attributes |= {member: name for slot, name in zip(slots, names, strict=True) for member in slot}

    def add_keys(member: Member, key: str) -> None:
        naming.keys[member] = key
        for number, child in enumerate(tree.children(member)):
            add_keys(child, f"{key}.{number if isinstance(member, Chain) else naming.attributes[child]}")

    for member in members:
        add_keys(member, naming.attributes[member])
    return naming


def stage_of(tree: Tree, block: Block) -> str:
    """`conv2` for the block `conv2_block3`, and `block5` for `block5c`."""
    return re.sub(r"([_/][a-z]*_?\d+|(?<=\d)[a-z])$", "", _path(tree, block).rstrip("_/"))


def _path(tree: Tree, member: Member) -> str:
    """A layer's scope and name. For a block, what those of its layers start with, up to a `_` or a `/`."""
    if not isinstance(member, Block | Chain):
        return f"{member.scope}/{member.name.rpartition('/')[2]}" if member.scope else member.name
    leaves = list(tree.leaves(member))
    weighted = [leaf for leaf in leaves if any("from" in rule for rule in leaf.rules)]
    paths = [_path(tree, leaf) for leaf in (weighted if len(weighted) > 1 else leaves)]
    shared = commonprefix(paths)  # noqa: RUF071
    if all(re.match(r"[a-z]", path[len(shared) :]) for path in paths) and re.search(r"\d$", shared):
        return f"{shared}_"  # block5a and block5b
    return re.sub(r"[^_/]*$", "", shared)


def _own_name(tree: Tree, member: Member, inside: str) -> str:
    """Empty for a block whose layers' names share nothing that tells."""
    if not isinstance(member, Block | Chain) and not inside:
        name = member.name
        if member.kind != "module":
            name = re.sub(r":\d+$|/\.ATTRIBUTES.*", "", name)
        return identifier("_".join(name.split("/")[-2:]), "layer")
    words = _path(tree, member).removeprefix(inside).strip("_/")
    if isinstance(member, Block | Chain):
        scope, _, words = words.rpartition("/")
        if isinstance(member, Chain) and all(_path(tree, item).endswith("/") for item in member.items):
            is_partial = not _path(tree, member).endswith("/")  # residual_ of residual_1/ and residual_2/
            words = scope.rpartition("/")[2] if is_partial else words
    # An identifier cannot start with a digit, so 1_conv becomes conv1.
    name = identifier(re.sub(r"^(\d+)[_/]([A-Za-z_]+)$", r"\2\1", words), "layer") if words else ""
    return "" if isinstance(member, Block | Chain) and _AUTOMATIC.fullmatch(name) else name


def _slot_name(tree: Tree, cls: BlockClass, slot: Sequence[Member]) -> str:
    names = {
        _own_name(tree, member, _path(tree, block) or "/") for block, member in zip(cls.instances, slot, strict=True)
    }
    if len(names) > 1:
        names = {re.sub(r"_?\d+(?=_|$)", "", name) for name in names}
    return "" if len(names) > 1 or _AUTOMATIC.fullmatch(name := names.pop()) or name == "layer" else name


def _role(member: Member, naming: Naming) -> str:
    if isinstance(member, Chain):
        return "blocks"
    if isinstance(member, Block):
        return identifier(naming.classes[member.of].rstrip("0123456789"), "block")
    name = module_class(member)
    if not name:
        return "weight" if member.kind == "parameter" else "constant"
    return next((role for pattern, role in _ROLES.items() if re.search(pattern, name)), name.lower())


def _distinct(names: list[str]) -> list[str]:
    totals, used, distinct = Counter(names), set(MODULE_ATTRIBUTES), []
    for name in names:
        if totals[name] > 1 or name in used:
            stem = f"{name}_" if name[-1].isdigit() else name
            numbered = (f"{stem}{number}" for number in range(1, len(names) + 2))
            name = next(one for one in numbered if one not in used and one not in totals)
        used.add(name)
        distinct.append(name)
    return distinct


def _scope_name(tree: Tree, cls: BlockClass) -> str:
    """After the scope that each instance has to itself, since that was often a class too."""
    paths = [_path(tree, block) for block in cls.instances]
    stems = {re.sub(r"_?\d+", "", identifier(path.rstrip("/").rpartition("/")[2], "")) for path in paths}
    is_scope = all(path.endswith("/") for path in paths) and len(set(paths)) == len(paths)
    if is_scope and len(stems) == 1 and len(stem := stems.pop().strip("_")) > 3 and not _AUTOMATIC.fullmatch(stem):
        return stem.title().replace("_", "")
    return ""


def _what_it_does(tree: Tree, block: Block) -> str:
    body = block.body
    nodes = [node for step in body.steps for node in ast.walk(step.statement)]
    sums = [node for node in nodes if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add)]
    sums = [node for node in sums if all(source(side).startswith("_v") for side in (node.left, node.right))]
    classes = [module_class(leaf) for leaf in tree.leaves(block)]
    if any("Attention" in name for name in classes):
        return "AttentionBlock"
    if any(body.inputs[0] in (source(node.left), source(node.right)) for node in sums):
        return "ResidualBlock"
    if sums:
        return "ProjectionBlock"
    if any(isinstance(node, ast.Attribute) and node.attr == "cat" for node in nodes):
        return "ConcatBlock"
    kinds = ("SeparableConv", "Conv", "Linear", "LSTM", "GRU")
    return next((f"{kind}Block" for name in classes for kind in kinds if kind in name), "Block")
