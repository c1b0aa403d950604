"""The verbs: plan a migration, then write it to a file or into a model."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tf2torch import engine
from tf2torch.api.summary import Summary, summarise
from tf2torch.checkpoint import Checkpoint
from tf2torch.checkpoint.ema import ema_note, with_ema
from tf2torch.common.dtypes import TORCH_DTYPES, DType, parse_dtype
from tf2torch.common.errors import MappingError, Tf2TorchError
from tf2torch.common.text import some
from tf2torch.distributed.fingerprints import fingerprints
from tf2torch.distributed.groups import team_of
from tf2torch.frontends.torch.dtensors import team_holding, tensor_parallel_axes
from tf2torch.frontends.torch.filling import fill
from tf2torch.frontends.torch.settings import kept_config_note, lightning_entries, transformers_config
from tf2torch.frontends.torch.spec import build_model
from tf2torch.frontends.torch.state import describe, state_of
from tf2torch.mapping import Document, Parameter, load_mapping, make_plan
from tf2torch.mapping.loading import snapshot
from tf2torch.mapping.problems import Problem, report
from tf2torch.mapping.splits import fused_keys, plan_splits
from tf2torch.plan import Plan
from tf2torch.readers import open_source
from tf2torch.writers.changes import files_named
from tf2torch.writers.context import Context
from tf2torch.writers.output import Output

if TYPE_CHECKING:
    from torch import nn

PathLike = str | os.PathLike[str]


def migrate(
    source: PathLike | Checkpoint,
    mapping: PathLike | Document,
    output: PathLike | None = None,
    *,
    model: nn.Module | str | None = None,
    dtype: Any = None,
    ema: bool = False,
    optimizer: bool | Mapping[str, Any] = False,
    wrap: str | None = None,
    extra: Mapping[str, Any] | None = None,
    max_shard_size: int | str | None = None,
    with_context: bool = False,
    tensor_parallel: int | None = None,
    resume: bool = False,
    dry_run: bool = False,
    force: bool = False,
    group: Any = None,
    progress: Callable[[int, int], None] | None = None,
) -> Summary:
    """Write the source's weights, as the mapping says, to a file or a folder.

        tf2torch.migrate("ckpt/", "centernet.yaml", "centernet.pt", model=net, wrap="state_dict")

    The options are those of `tf2torch migrate`. `progress` is called with the bytes done and the total.
    The ranks of a process `group` share the work, and must all call this. Without one, no other rank is involved.
    """
    team = team_of(group)
    with team.together(), ExitStack() as stack:
        document, float_type = load_mapping(mapping), _float_dtype(dtype)
        layout = (wrap, extra, max_shard_size, with_context, tensor_parallel, resume)
        destination = destination_for(output, Path(document.name).stem, *layout)
        path, checkpoint = destination.path, stack.enter_context(opened(source))
        destination.inputs = [*checkpoint.files, *document.files, *files_named(model)]
        if not destination.is_folder:  # a folder's files are named only once there is a plan
            destination.changes(force or dry_run).check()
        if isinstance(model, str):
            model = build_model(model, shapes_only=not document.keep)
        parameters = None if model is None else describe(model)
        plan = checked_plan(document, checkpoint, parameters, float_type, ema)
        _add_settings(destination, model, plan)
        if parameters and destination.is_safetensors and not (destination.is_folder and destination.config):
            plan.notes += _notes_on_ties(parameters)
        if tensor_parallel:
            destination.parallel = plan_splits(document, plan, tensor_parallel, getattr(model, "config", None))
        options = {"dtype": float_type and float_type.name, "ema": ema, "max_shard_size": max_shard_size}
        if with_context:
            built = None if model is None else f"{type(model).__module__}:{type(model).__qualname__}"
            destination.context = Context(checkpoint, plan, snapshot(document), {**options, "model": built})
        changes = destination.changes(force or dry_run, list(plan.targets.values()), team.size)
        changes.check()
        if destination.is_folder or team.size > 1:
            options |= {"max_shard_size": destination.shard_size, "with_context": with_context}
            options |= {"tensor_parallel": tensor_parallel}
            flags = {f"option --{name.replace('_', '-')}": value for name, value in options.items()}
            destination.facts = fingerprints(checkpoint, document, plan) | flags
            manner = {"output": os.path.realpath(path), "way to run": (resume, dry_run, force)}
            team.agree(destination.facts | manner)
        targets = list(plan.targets.values())
        if optimizer or optimizer == {}:
            from tf2torch.optimizers.in_file import add_optimizer

            targets += add_optimizer(destination, checkpoint, plan, model, optimizer, ema)
        if dry_run:
            destination.rehearse(targets, team.size)
            if changes.needs_force and not (force or resume):
                plan.notes += [f"{path} exists, so the real run needs --force. It would:", *changes.listing()]
        else:
            total = destination.nbytes(targets)
            team.on_progress = (lambda done: progress(done, total)) if progress else None
            plan.notes += destination.write(targets, force, team)
    team.on_progress = None
    if plan.target:
        plan.notes += f"Target: {plan.target}".replace("\n", "\n  ").splitlines()
    return summarise(checkpoint, plan, None if dry_run else path, dry_run)


def _add_settings(destination: Output, model: nn.Module | None, plan: Plan) -> None:
    destination.config = transformers_config(model, plan)
    if destination.is_folder and destination.config and (kept := destination.folder_changes.given_config):
        plan.notes.append(kept_config_note(model, destination.config, kept))
    if destination.is_lightning and "hyper_parameters" not in destination.extra:
        destination.lightning, notes = lightning_entries(model)
        plan.notes += notes


def _notes_on_ties(model: Mapping[str, Parameter]) -> list[str]:
    """`load_state_dict` needs every tied key and `load_model` refuses a second one, so no file suits both."""
    if tied := [key for key, parameter in model.items() if parameter.tied_to]:
        return [
            f"Tied weights are stored under each of their keys: {some(tied)}. Load them with "
            "`model.load_state_dict(load_file(...))`; `safetensors.torch.load_model` needs strict=False."
        ]
    return []


def destination_for(
    output: PathLike | None,
    default_name: str,
    wrap: str | None,
    extra: Mapping[str, Any] | None,
    max_shard_size: int | str | None,
    with_context: bool,
    tensor_parallel: int | None,
    resume: bool,
) -> Output:
    if "://" in str(output):
        raise Tf2TorchError(f"Cannot write to the URL {output}. Write to a local path, and upload that.")
    is_folder = with_context or resume or max_shard_size is not None or tensor_parallel is not None
    name = default_name + ("" if is_folder else ".safetensors")
    path = Path(os.path.expanduser(name if output is None else output))
    return Output(path, wrap, extra or {}, max_shard_size, with_context, tensor_parallel, resume)


def load_into(model: nn.Module, source: PathLike | Checkpoint, mapping: PathLike, *, ema: bool = False) -> Summary:
    """Fill a torch model with the source's weights, keeping its dtypes and devices.

    Keys, shapes, ties and checksums are all checked first: after an error the model is unchanged.
    If it holds DTensors, every rank of their mesh must call this, and each reads its own part.
    """
    import logging

    state, warnings = state_of(model), []
    team = team_holding(state.values())
    with team.together(), opened(source) as checkpoint:
        document = load_mapping(mapping)
        plan = checked_plan(document, checkpoint, describe(model), None, ema)
        if team.size > 1:
            team.agree({**fingerprints(checkpoint, document, plan), "option `ema`": ema})
        if fused := fused_keys(document, plan, tensor_parallel_axes(model, state)):
            warnings.append(
                f"{some(fused)}: fused from several sections, such as q, k and v, and sharded in plain runs, so no "
                "rank holds its share of each. Gather the output before splitting it, or use a layer for each section."
            )
        fill(model, list(plan.targets.values()), team)
    plan.notes += warnings
    for note in [*checkpoint.notes, *warnings, *filter(None, [None if ema else ema_note(checkpoint)])]:
        if team.leads:
            logging.getLogger("tf2torch").warning("%s", note)
    return summarise(checkpoint, plan, None)


@contextmanager
def opened(source: PathLike | Checkpoint) -> Iterator[Checkpoint]:
    if isinstance(source, Checkpoint):
        yield source
    else:
        with open_source(source) as checkpoint:
            yield checkpoint


def _float_dtype(given: Any) -> DType | None:
    if given is None:
        return None
    dtype = parse_dtype(getattr(given, "__name__", None) or str(given))
    if dtype is None or dtype.kind != "float" or dtype.name not in TORCH_DTYPES:
        floats = sorted(name for name in TORCH_DTYPES if "float" in name)
        raise Tf2TorchError(f"--dtype {given} is not a float type. Choose from: {', '.join(floats)}.")
    return dtype


def checked_plan(
    document: Document, checkpoint: Checkpoint, model: Mapping[str, Parameter] | None, dtype: DType | None, ema: bool
) -> Plan:
    checkpoint.require_intact()
    if ema:
        checkpoint = with_ema(checkpoint)
    hints = (*checkpoint.notes, *filter(None, [ema_note(checkpoint)]))
    try:
        plan = make_plan(document, checkpoint, model, dtype, hints)
    except MappingError as error:
        if not model or not all(parameter.unwrapped for parameter in model.values()):
            raise
        try:
            plan = _plan_through_wrappers(document, checkpoint, model, dtype, hints)
        except MappingError as inner:
            # With the naming that the mapping does not use, every key is reported as well.
            raise min(inner, error, key=lambda refusal: len(str(refusal))) from None
    plan.notes[:0] = hints
    problems = []
    for first, second in ([plan.targets[key] for key in keys] for keys in plan.ties):
        if not engine.same_values(first.value, second.value):
            fault = (
                f"the model ties {first.key} and {second.key}, but their sources differ: "
                f"{first.origin} and {second.origin}."
            )
            fix = """Untie them in the model; for hf:, with --model-args '{"tie_word_embeddings": false}'."""
            problems.append(Problem(second.where, (fault, fix), "tied weights", second.key))
    if problems:
        raise report(problems)
    return plan


def _plan_through_wrappers(
    document: Document,
    checkpoint: Checkpoint,
    model: Mapping[str, Parameter],
    dtype: DType | None,
    hints: tuple[str, ...],
) -> Plan:
    """For a mapping that was written before DDP or torch.compile wrapped the model."""
    keys = {parameter.unwrapped: key for key, parameter in model.items()}
    inner = {p.unwrapped: replace(p, tied_to=p.tied_to and model[p.tied_to].unwrapped) for p in model.values()}
    plan = make_plan(document, checkpoint, inner, dtype, hints)
    plan.targets = {keys[key]: replace(target, key=keys[key]) for key, target in plan.targets.items()}
    plan.ties = [(keys[first], keys[second]) for first, second in plan.ties]
    example = next((f": {key} is {wrapped}" for key, wrapped in keys.items() if key != wrapped), "")
    plan.notes.append(f"The keys are those of the wrapped model{example}.")
    return plan
