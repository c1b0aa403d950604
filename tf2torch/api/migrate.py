"""The verb `migrate`: write a source's weights as a mapping says, which it infers and verifies if none is given."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tf2torch.api.arguments import PathLike, opened, torch_model, working_model
from tf2torch.api.computed import with_lora_merged
from tf2torch.api.keywords import public
from tf2torch.api.planning import checked_plan
from tf2torch.api.summary import Summary, nothing_written, summarise, with_verdict
from tf2torch.api.verdicts import Verification
from tf2torch.checkpoint import Checkpoint
from tf2torch.checkpoint.lora import lora_factors
from tf2torch.common.dtypes import TORCH_DTYPES, DType, parse_dtype
from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.recording_options import RecordingOptions
from tf2torch.common.text import some
from tf2torch.distributed.groups import team_of
from tf2torch.distributed.team import Team
from tf2torch.frontends.torch.settings import kept_config_note, lightning_entries, transformers_config
from tf2torch.frontends.torch.spec import Arguments
from tf2torch.frontends.torch.state import describe
from tf2torch.mapping import Document, Parameter, load_mapping
from tf2torch.mapping.loading import snapshot
from tf2torch.plan import Plan
from tf2torch.writers.changes import files_named
from tf2torch.writers.context import Context
from tf2torch.writers.output import Destination, Output

if TYPE_CHECKING:
    from torch import nn

    from tf2torch.api.pretrained import Pretrained


@public
def migrate(
    source: PathLike | Checkpoint,
    mapping: PathLike | Document | None = None,
    output: PathLike | None = None,
    *,
    model: nn.Module | str | None = None,
    model_args: Arguments = None,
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
    hints: Iterable[str] | Mapping[str, str] = (),
    trace: PathLike | None = None,
    weights_only: bool = False,
    verify: bool = False,
    strict: bool = False,
    lora: str = "merge",
    lora_alpha: float | None = None,
    adapter: PathLike | None = None,
    **recording: Any,
) -> Summary:
    """Write the source's weights to a file or a folder.

    Without a mapping, one is inferred from `model`, verified, and saved beside the output. A folder that transformers
    saved from TensorFlow needs neither. With a mapping, the port is verified if you ask, or if the mapping records that
    it has not passed.

    Args:
        source: A path or a URL, or a `Checkpoint` that is open.
        mapping: A mapping file, or the name of a shipped one.
        output: A `.safetensors`, `.pt` or `.ckpt` file, or a folder.
        model: A torch model or a SPEC, whose keys and shapes are checked. It is left as it was.
        model_args: The arguments of a SPEC's class or function.
        dtype: Cast floats to this type.
        ema: Take each weight's moving average.
        optimizer: Also write the optimizer's state. A dict gives the torch optimizer's settings.
        wrap: In a torch file, nest the state dict under this key.
        extra: Further entries of a torch file.
        max_shard_size: Of the files in a folder, such as "2GB".
        with_context: Write a record of the migration beside the weights.
        tensor_parallel: Write a file for each of this many ranks.
        resume: Continue a folder that was interrupted.
        dry_run: Write nothing, and give the plan in the result.
        force: Replace the output.
        group: A process group whose ranks share the work. All must call this.
        progress: Called with the bytes done and the total.
        hints: For an inferred mapping, pairs as "FROM=TO".
        trace: A file from `record`, to compare with in place of a run.
        weights_only: Run no model.
        verify: Compare with TensorFlow before writing.
        strict: Verify, and fail a pass that leaves something unchecked.
        lora: "merge" the factors into their kernels, or keep them "separate" as a PEFT adapter.
        lora_alpha: Keras' `lora_alpha`, where the source does not show it.
        adapter: KerasHub's `.lora.h5` for these weights.
        recording: How to run the TensorFlow model: the keywords of `record`, such as `input_shape`.

    Returns:
        A summary, which is false if inference or verification failed. Weights that may be wrong are then not written.
        Its `verified` says whether a check was passed.

    Raises:
        SourceError: The source cannot be read.
        MappingError: The mapping is malformed.
        CheckError: The mapping does not fit the source or the model.
        Tf2TorchError: The output is in the way, or the options do not go together.

    Example:
        >>> summary = tf2torch.migrate("model.keras", model=Net(), output="out.safetensors")
        >>> bool(summary), summary.verified
        (True, True)
    """
    team = team_of(group)
    with team.together():
        team.agree({"use of --mapping": mapping is None})
        options = RecordingOptions(**recording)
        job = _Job(_float_dtype(dtype), ema, optimizer, dry_run, force, team, progress, lora)
        _check_lora(lora, lora_alpha, adapter, ema, tensor_parallel)
        destination = partial(Destination, output, wrap, extra, max_shard_size, with_context, tensor_parallel, resume)
        verify = verify or strict
        if verify and weights_only:
            raise Tf2TorchError("--weights-only runs no model, so it cannot go with --verify or --strict.")
        if verify and model is None:
            raise Tf2TorchError("Verifying needs the torch model. Pass --model file.py:name.")
        if mapping is not None:
            if hints:
                raise Tf2TorchError("Hints serve to infer a mapping. Leave out those, or --mapping.")
            document, to_run = load_mapping(mapping), None if weights_only else model
            check = Verification(document, to_run, model_args, trace, options, ema, strict, is_demanded=verify)
            place = job.checked(destination(Path(document.name).stem))
            with _adapted(source, adapter, lora_alpha) as checkpoint:
                document = check.document = with_lora_merged(document, checkpoint, options, lora_alpha)
                given = files_named(model, trace, options.inputs, options.tf_model)
                inputs = [*checkpoint.files, *document.files, *given]
                if not place.is_folder:  # a folder's files are named only once there is a plan
                    Output(place, inputs).changes(force or dry_run).check()
                built = torch_model(model, model_args, shapes_only=not document.keep)
                verdict = team.led(lambda: check.decide(checkpoint))
                if not verdict.may_write:
                    return with_verdict(nothing_written(checkpoint), verdict, check.report)
                summary = job.run(checkpoint, document, built, place, inputs)
                return with_verdict(summary, verdict, check.report)
        if tensor_parallel:
            raise Tf2TorchError(
                "--tensor-parallel needs --mapping. Write one with `tf2torch map`, and add `tensor_parallel`."
            )
        from tf2torch.api.infer_mapping import infer
        from tf2torch.api.one_step import OneStep, default_name
        from tf2torch.api.pretrained import pretrained_twin
        from tf2torch.inference.hints import parse_hints
        from tf2torch.inference.shipped import kerashub_mapping

        ours = torch_model(None, model_args) if model is None else working_model(model, model_args)
        with _adapted(source, adapter, lora_alpha) as checkpoint:
            inputs = [*checkpoint.files, *files_named(model, ours, trace, options.inputs, options.tf_model)]
            if ours is None:
                twin = pretrained_twin(checkpoint)
                built, job = twin.model, replace(job, pretrained=twin)
                inputs.append(twin.folder.config_file)
                weights_only = weights_only or not (trace or options.any_given)
            else:
                built = ours
            place = job.checked(destination(default_name(built, model)))
            # KerasHub's classes are code that no file holds, so nothing could be run to infer a mapping.
            is_kerashub = adapter or str((checkpoint.architecture or {}).get("module")).startswith("keras_hub.")
            may_run = verify or hints or trace or options.any_given
            if is_kerashub and not may_run and (shipped := kerashub_mapping(checkpoint, describe(built))):
                summary = job.run(checkpoint, shipped, built, place, inputs)
                return replace(summary, notes=(f"Used the shipped mapping {shipped.name}.", *summary.notes))
            return OneStep(checkpoint, built, place, inputs, force, dry_run).run(
                team,
                infer=lambda: infer(
                    checkpoint,
                    built,
                    None,
                    parse_hints(hints),
                    trace,
                    options,
                    weights_only=weights_only,
                    ema=ema,
                    must_run=verify,
                    strict=strict,
                    lora_alpha=lora_alpha,
                ),
                write=lambda document: job.run(checkpoint, document, built, place, [*inputs, *document.files]),
            )


@dataclass(frozen=True)
class _Job:
    """How to convert and write, whichever mapping is used."""

    dtype: DType | None
    ema: bool
    optimizer: bool | Mapping[str, Any]
    dry_run: bool
    force: bool
    team: Team
    progress: Callable[[int, int], None] | None
    lora: str
    pretrained: Pretrained | None = None  # if the source's own config gave the model

    def checked(self, place: Destination) -> Destination:
        if self.lora == "separate" and not place.is_folder:
            raise Tf2TorchError(f"--lora separate writes a folder. Name one, as in -o {place.path.with_suffix('')}.")
        return place

    def run(
        self,
        checkpoint: Checkpoint,
        document: Document,
        model: nn.Module | None,
        place: Destination,
        inputs: list[Path],
    ) -> Summary:
        parameters = None if model is None else describe(model)
        plan = checked_plan(document, checkpoint, parameters, self.dtype, self.ema)
        adapter = {}
        if self.lora == "separate":
            from tf2torch.writers.peft_adapter import separate_adapter

            adapter = separate_adapter(plan, parameters, self.dry_run)
        if self.pretrained:
            self.pretrained.finish(plan, place.is_folder)
        output = self._output(checkpoint, document, model, plan, place, inputs)
        output = replace(output, companions={**output.companions, **adapter})
        if parameters and place.is_safetensors and not (place.is_folder and output.config):
            plan.notes += _notes_on_ties(parameters)
        targets = list(plan.targets.values())
        changes = output.changes(self.force or self.dry_run, targets, self.team.size)
        changes.check()
        facts = self._agreed_facts(checkpoint, document, plan, place)
        if self.optimizer or self.optimizer == {}:
            from tf2torch.optimizers.in_file import optimizer_entries

            state = optimizer_entries(place, checkpoint, plan, model, self.optimizer, self.ema)
            output = replace(output, optimizer=(state.wrap, state.entries))
            targets += state.targets
            used = {tensor for target in state.targets for tensor in target.value.sources()}
            plan.mapped += [tensor for tensor in plan.set_aside if tensor in used]
            plan.set_aside = [tensor for tensor in plan.set_aside if tensor not in used]
            plan.notes += state.notes
        if self.dry_run:
            output.rehearse(targets, self.team.size)
            if changes.needs_force and not (self.force or place.resume):
                plan.notes += [f"{place.path} exists, so the real run needs --force. It would:", *changes.listing()]
        else:
            if progress := self.progress:
                total = output.nbytes(targets)
                self.team.on_progress = lambda done: progress(done, total)
            plan.notes += output.write(targets, self.force, self.team, facts)
            self.team.share(None)  # all ranks have finished, so the last report of progress is the total
            self.team.on_progress = None
        if plan.target:
            plan.notes += f"Target: {plan.target}".replace("\n", "\n  ").splitlines()
        return summarise(checkpoint, plan, None if self.dry_run else place.path, self.dry_run)

    def _output(
        self,
        checkpoint: Checkpoint,
        document: Document,
        model: nn.Module | None,
        plan: Plan,
        place: Destination,
        inputs: list[Path],
    ) -> Output:
        """What is written beside the tensors. Notes on it are added to the plan."""
        config = transformers_config(model, plan, self.pretrained.config if self.pretrained else None)
        companions: dict[str, Path | bytes] = dict(self.pretrained.folder.companions() if self.pretrained else {})
        lightning, parallel, context = dict[str, Any](), None, None
        if place.is_lightning and "hyper_parameters" not in place.extra:
            lightning, notes = lightning_entries(model)
            plan.notes += notes
        if place.tensor_parallel:
            from tf2torch.mapping.splits import plan_splits

            parallel = plan_splits(document, plan, place.tensor_parallel, getattr(model, "config", None))
        if place.with_context:
            built = None if model is None else f"{type(model).__module__}:{type(model).__qualname__}"
            options = self._options | {"max_shard_size": place.max_shard_size, "model": built}
            context = Context(checkpoint, plan, snapshot(document), options)
        output = Output(place, inputs, config, lightning, parallel, context, companions=companions)
        if place.is_folder and config and (kept := output.folder_changes.given_config):
            plan.notes.append(kept_config_note(model, config, kept))
        return output

    @property
    def _options(self) -> dict[str, Any]:
        lora = {} if self.lora == "merge" else {"lora": self.lora}
        return {"dtype": self.dtype and self.dtype.name, "ema": self.ema, **lora}

    def _agreed_facts(
        self, checkpoint: Checkpoint, document: Document, plan: Plan, place: Destination
    ) -> dict[str, Any]:
        """What all ranks, and a run that resumes this one, must agree on. Unfinished folders store these names."""
        if not place.is_folder and self.team.size == 1:
            return {}
        from tf2torch.distributed.fingerprints import fingerprints

        options = self._options | {"max_shard_size": place.shard_size, "with_context": place.with_context}
        options |= {"tensor_parallel": place.tensor_parallel}
        flags = {f"option --{name.replace('_', '-')}": value for name, value in options.items()}
        facts: dict[str, Any] = fingerprints(checkpoint, document, plan) | flags
        manner = {"output": os.path.realpath(place.path), "way to run": (place.resume, self.dry_run, self.force)}
        self.team.agree(facts | manner)
        return facts


def _check_lora(lora: str, alpha: float | None, adapter: object, ema: bool, tensor_parallel: int | None) -> None:
    if lora not in ("merge", "separate"):
        raise Tf2TorchError(f"--lora takes merge or separate, not {lora}.")
    if alpha is not None and not (isinstance(alpha, int | float) and 0 < alpha < float("inf")):
        raise Tf2TorchError(f"--lora-alpha {alpha} is not a number above 0.")
    if adapter is not None and ema:
        raise Tf2TorchError("--adapter belongs to the raw weights, so it cannot go with --ema.")
    if lora == "separate" and tensor_parallel:
        raise Tf2TorchError("--lora separate cannot go with --tensor-parallel, since PEFT loads one whole model.")


@contextmanager
def _adapted(source: PathLike | Checkpoint, adapter: PathLike | None, alpha: float | None) -> Iterator[Checkpoint]:
    with opened(source) as checkpoint:
        if alpha is not None and not lora_factors(checkpoint):
            raise Tf2TorchError(f"{checkpoint.location} holds no LoRA factors, so --lora-alpha has no use.")
        if adapter is None:
            yield checkpoint
        else:
            from tf2torch.readers.keras.lora_file import with_adapter

            yield with_adapter(checkpoint, adapter)


def _notes_on_ties(model: Mapping[str, Parameter]) -> list[str]:
    """`load_state_dict` needs every tied key and `load_model` refuses a second one, so no file suits both."""
    if tied := [key for key, parameter in model.items() if parameter.tied_to]:
        return [
            f"Tied weights are stored under each of their keys: {some(tied)}. Load them with "
            "`model.load_state_dict(load_file(...))`; `safetensors.torch.load_model` needs strict=False."
        ]
    return []


def _float_dtype(given: Any) -> DType | None:
    if given is None:
        return None
    dtype = parse_dtype(getattr(given, "__name__", None) or str(given))
    if dtype is None or dtype.kind != "float" or dtype.name not in TORCH_DTYPES:
        floats = sorted(name for name in TORCH_DTYPES if "float" in name)
        raise Tf2TorchError(f"--dtype {given} is not a float type. Choose from: {', '.join(floats)}.")
    return dtype
