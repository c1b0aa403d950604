"""A folder that PEFT's `PeftModel.from_pretrained` loads: the LoRA factors of a plan, apart from its base weights."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from tf2torch import engine
from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.text import count, some
from tf2torch.mapping import Parameter
from tf2torch.plan import Plan, Target, build
from tf2torch.plan.arithmetic import Cast
from tf2torch.plan.build import ShapeError
from tf2torch.plan.expr import Expr, Source
from tf2torch.plan.lora import Factors, factors_of, lora_of
from tf2torch.writers.folder_changes import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from tf2torch.writers.safetensors import SafetensorsFile

_PREFIX = "base_model.model"


@dataclass(frozen=True)
class _Adapted:
    module: str
    kind: str  # linear, conv, embedding, or turned: a linear layer whose weight has the inputs for rows
    factors: Factors


def separate_adapter(plan: Plan, model: Mapping[str, Parameter] | None, dry_run: bool) -> dict[str, bytes]:
    """Leave the base weights in the plan, and return the adapter's files."""
    layers = {}
    for key, target in plan.targets.items():
        try:
            if factors := factors_of(target.value):
                layers[key] = _Adapted(key.rpartition(".")[0], _kind(target, plan, model), factors)
        except ShapeError as error:
            raise Tf2TorchError(f"PEFT has no adapter for {key}: {error}. Pass --lora merge.") from None
    if not layers:
        raise Tf2TorchError(
            "There are no LoRA factors to keep apart. Keras merges them into a .keras or .weights.h5 file, so name an "
            "export or a checkpoint, or pass --adapter; and let the mapping neither take nor ignore them."
        )
    for key, layer in layers.items():
        plan.targets[key] = replace(plan.targets[key], value=layer.factors.base)
    modules, targets = _entries(layers, plan)
    plan.notes = [note for note in plan.notes if not note.startswith("Merged LoRA")]
    plan.notes.append(
        f"Kept LoRA apart for {count(len(modules), 'layer')}: {some(modules)}. The weights are the base model's. Load "
        f"{Path(ADAPTER_CONFIG).parent} onto it with `PeftModel.from_pretrained`."
    )
    if any(".base_layer.out_proj." in target.key for target in targets):
        plan.notes.append("Use PEFT 0.22 or later. Earlier versions apply the adapter of attention's out_proj twice.")
    config = _config(modules, {key.rpartition(".")[0] for key in plan.targets})
    config["fan_in_fan_out"] = any(layer.kind == "turned" for layer in layers.values())
    weights = b"" if dry_run else _serialised(targets)
    return {ADAPTER_CONFIG: (json.dumps(config, indent=2) + "\n").encode(), ADAPTER_WEIGHTS: weights}


def _kind(target: Target, plan: Plan, model: Mapping[str, Parameter] | None) -> str:
    module, _, name = target.key.rpartition(".")
    if not module or name not in ("weight", "in_proj_weight"):
        raise ShapeError("it is not the weight of a Linear, Embedding, convolution or MultiheadAttention submodule")
    if model is not None:
        if kind := model[target.key].lora_kind:
            return kind
        raise ShapeError("PEFT does not know the class of its module")
    value = target.value.value if isinstance(target.value, Cast) else target.value
    factors = [lora.parts[0] for lora in map(lora_of, value.sources()) if lora]
    is_table = any("embeddings" in factor.path + factor.name for factor in factors)
    # A table may also serve a linear head, and a kernel that is not transposed is for some other class.
    is_shared = any(other is not target and other.value.sources() == value.sources() for other in plan.targets.values())
    if is_table != isinstance(value, Source) or (is_table and is_shared):
        raise Tf2TorchError(f"PEFT's factors for {module} depend on the class of that module. Pass --model.")
    return "embedding" if is_table else "conv" if value.ndim > 2 else "linear"


def _entries(layers: dict[str, _Adapted], plan: Plan) -> tuple[dict[str, tuple[int, float]], list[Target]]:
    """Each module's rank and scale, and the tensors."""
    modules: dict[str, tuple[int, float]] = {}
    tensors: dict[str, Expr] = {}
    for key, layer in layers.items():
        factors, name, parent = layer.factors, layer.module, layer.module.removesuffix(".out_proj")
        if f"{parent}.in_proj_weight" in plan.targets:
            if parent not in modules:
                modules[parent], held = _attention(parent, layers, plan)
                tensors |= held
            continue
        modules[name], a, b = (factors.rank, factors.scale), factors.columns, factors.rows
        if layer.kind in ("embedding", "turned"):
            a, b = build.permute(factors.rows, (1, 0)), build.permute(factors.columns, (1, 0))
        elif layer.kind == "conv":
            shape = plan.targets[key].value.shape
            a, b = build.reshape(a, (factors.rank, *shape[1:])), build.reshape(b, (*b.shape, *(1,) * (len(shape) - 2)))
        spelling = "lora_embedding_{}" if layer.kind == "embedding" else "lora_{}.weight"
        tensors |= {f"{name}.{spelling.format('A')}": a, f"{name}.{spelling.format('B')}": b}
    return modules, [Target(f"{_PREFIX}.{key}", value) for key, value in tensors.items()]


def _attention(name: str, layers: dict[str, _Adapted], plan: Plan) -> tuple[tuple[int, float], dict[str, Expr]]:
    """PEFT adapts both projections of nn.MultiheadAttention, with one rank and one scale. Zeros fill up the smaller."""
    places = {f"{name}.in_proj_weight": name, f"{name}.out_proj.weight": f"{name}.base_layer.out_proj"}
    given = [layers[key].factors for key in places if key in layers]
    rank, scale, dtype = max(factors.rank for factors in given), given[0].scale, given[0].rows.dtype
    tensors: dict[str, Expr] = {}
    for key, place in places.items():
        (height, width), factors = plan.targets[key].value.shape, layers[key].factors if key in layers else None
        spare = rank - (factors.rank if factors else 0)
        a, b = [build.full((spare, width), 0, dtype)], [build.full((height, spare), 0, dtype)]
        if factors:
            a.insert(0, factors.columns)
            b.insert(0, build.combine(np.multiply, factors.rows, factors.scale / scale))
        tensors |= {f"{place}.lora_A.weight": build.concat(a, 0), f"{place}.lora_B.weight": build.concat(b, 1)}
    return (rank, scale), tensors


def _config(modules: dict[str, tuple[int, float]], others: Collection[str]) -> dict[str, Any]:
    # PEFT takes a name for the ending of any module's name, so `fc` would also mean `block.fc`.
    scopes = {
        ".".join(parts[:end]) for parts in (other.split(".") for other in others) for end in range(len(parts) + 1)
    }
    endings = {scope[at + 1 :] for scope in scopes for at, letter in enumerate(scope) if letter == "."}
    patterns = {name: f"^{re.escape(name)}" if name in endings else name for name in modules}
    ranks = {name: rank for name, (rank, _) in modules.items()}
    alphas = {name: _plain_number(rank * scale) for name, (rank, scale) in modules.items()}
    rank, alpha = next(iter(ranks.values())), next(iter(alphas.values()))
    return {
        "peft_type": "LORA",
        "peft_version": "0.22.0",  # it doubles the out_proj factors of attention in a file from an earlier one
        "task_type": None,
        "target_modules": list(modules) if endings.isdisjoint(modules) else "|".join(map(re.escape, modules)),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {patterns[name]: own for name, own in ranks.items() if own != rank},
        "alpha_pattern": {patterns[name]: own for name, own in alphas.items() if own != alpha},
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }


def _plain_number(number: float) -> float:
    return round(number) if abs(number - round(number)) < 1e-9 else number


def _serialised(targets: list[Target]) -> bytes:
    with TemporaryDirectory(prefix="tf2torch-") as folder:
        file = Path(folder, "adapter")
        file.touch()
        with SafetensorsFile(targets).writing(file) as sink:
            engine.run(targets, sink)
        return file.read_bytes()
