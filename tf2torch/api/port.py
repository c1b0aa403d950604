"""The verb `port`: write a torch model from a TensorFlow one, fill it through a mapping, and verify it."""

from __future__ import annotations

import keyword
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

from tf2torch.api.arguments import PathLike, opened
from tf2torch.api.computed import as_layers_use_it
from tf2torch.api.keywords import public, with_flags
from tf2torch.api.migrate import migrate
from tf2torch.checkpoint import Checkpoint
from tf2torch.checkpoint.computed import computed_notes
from tf2torch.codegen.rendering import Rendering, render
from tf2torch.codegen.rendering.learned_file import learned_file
from tf2torch.codegen.rendering.model_file import IMPORTED_NAMES, WEIGHTS_FILE
from tf2torch.codegen.rendering.vendoring import LAYERS_MODULE, vendored_names
from tf2torch.codegen.sources import translation_of
from tf2torch.codegen.translation import Translation
from tf2torch.codegen.values import Value, channels_first_order, held_as
from tf2torch.common.errors import CheckError, Tf2TorchError
from tf2torch.common.recording_options import RecordingOptions
from tf2torch.common.text import count, printable, some
from tf2torch.inference.proposal import FlatRule, Proposal, flat_document
from tf2torch.inference.writing import meaning_of, write_mapping
from tf2torch.plan.interface import CHANNELS_FIRST, SAME, WHOLE, Interface, Link
from tf2torch.verification.report import Report
from tf2torch.writers.changes import files_named
from tf2torch.writers.port_folder import LEARNED_FILE, MAPPING_FILE, MODEL_FILE, REPORT_FILE, new_port_folder

_MAX_LISTED = 30


@dataclass(repr=False)
class Port:
    """What `port` wrote. It is true unless the port is unfinished, failed, or could not be checked when it should."""

    folder: Path
    ok: bool = True
    report: Report | None = None  # None if it was not verified
    notes: list[str] = field(default_factory=list)  # what is not carried over, or differs
    unfinished: list[str] = field(default_factory=list)  # the classes whose `forward` is left to write
    is_quantized: bool = False  # the source is, and the port is its float model
    summary: str = ""
    random_outputs: list[str] = field(default_factory=list)  # which no comparison can check
    fed_tensors: list[str] = field(default_factory=list)  # where it starts, behind features that it cannot compute

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return "\n\n".join([*([str(self.report)] if self.report is not None else []), self.summary])


@public
def port(
    source: PathLike | Checkpoint, output: PathLike, *, name: str = "Model", force: bool = False, **recording: Any
) -> Port:
    """Write the source's model as PyTorch code, with its weights, and verify it.

    Args:
        source: A file or folder that holds a model, and not just weights.
        output: The folder to write.
        name: The name of the model's class.
        force: Replace an earlier port. Its code is kept beside the new one if it differs.
        recording: The keywords of `record`, such as `input_shape`.

    Returns:
        A result that is true if the port can be used. It has the `report`, and `notes` on what is not carried.

    Raises:
        CheckError: Some layers cannot be translated. All are listed, and nothing is written.
        Tf2TorchError: The source cannot be read, or the output is in the way.

    Example:
        >>> result = tf2torch.port("model.keras", "net")
        >>> bool(result), (result.folder / "model.py").exists()
        (True, True)
    """
    _check_name(name)
    folder, options = Path(os.path.expanduser(output)), RecordingOptions(**recording)
    with opened(source) as checkpoint:
        inputs = [*checkpoint.files, *files_named(options.inputs, options.tf_model)]
        if options.tf_model is not None and not str(options.tf_model).lower().endswith(".json"):
            from tf2torch.importers.tensorflow.live import build

            # Once, since Keras numbers the layers of each new model differently.
            recording |= {"tf_model": build(options.tf_model, options.tf_model_args), "tf_model_args": None}
            options = RecordingOptions(**recording)
        with new_port_folder(folder, inputs, force) as (draft, kept):
            result = write_port(checkpoint, draft, name, options)
            result.folder = folder
            if result.unfinished:
                _mark(draft, "UNFINISHED: some `forward` methods are left to write", "pending")
                result.ok, result.summary = False, _how_to_finish(result, checkpoint, name)
            else:
                behind = {"input_tensors": result.fed_tensors} if result.fed_tensors else {}
                _verify(result, checkpoint, draft, name, recording | behind)
    result.notes += [f"The earlier code differs, and is kept as {path}." for path in kept]
    return result


def _check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Z][A-Za-z0-9_]*", name) or keyword.iskeyword(name):
        raise Tf2TorchError(f"--name {printable(name)} is no name for a class. Use ASCII letters, as in --name MyNet.")
    if name in IMPORTED_NAMES or name in vendored_names():
        raise Tf2TorchError(f"The generated code has another use for the name {name}. Pass --name {name}Net.")


def write_port(checkpoint: Checkpoint, folder: Path, name: str, options: RecordingOptions) -> Port:
    """All but the verification, so that neither framework is imported for a Keras or TFLite file."""
    checkpoint = as_layers_use_it(checkpoint, options)
    translation = translation_of(checkpoint, options)
    if translation.problems:
        raise CheckError(_problems(translation))
    if name in (taken := [definition.name for definition in translation.classes]):
        raise Tf2TorchError(f"The model has a custom layer named {name}. Pass another --name.")
    rendering = render(translation, name, Path(checkpoint.location).name)
    result = Port(folder, notes=[*checkpoint.notes, *translation.notes], unfinished=taken)
    result.notes += [f"{note} The port trains the result." for note in computed_notes(checkpoint.tensors.values())]
    result.random_outputs = translation.random_outputs
    result.is_quantized, result.fed_tensors = translation.is_quantized, translation.fed_tensors
    rendering.files[MAPPING_FILE] = _mapping(checkpoint, translation, rendering, result.notes)
    folder.mkdir(parents=True, exist_ok=True)
    for file, text in rendering.files.items():
        (folder / file).write_text(text, encoding="utf-8")
    if rendering.rules:
        with_flags(migrate)(checkpoint, folder / MAPPING_FILE, folder / WEIGHTS_FILE, force=True)
    return result


def _problems(translation: Translation) -> str:
    groups: dict[tuple[str, str], list[str]] = {}
    for problem in translation.problems:
        groups.setdefault((problem.kind, problem.reason), []).append(problem.name)
    lines = [printable(f"  {some(names)} ({kind}): {reason}.") for (kind, reason), names in groups.items()]
    advice = (
        "Nothing was written. In a graph, --input-tensor and --output-tensor choose the part to port, and "
        "`tf2torch tree --ops` lists the tensors. Or write the torch model, and use `tf2torch migrate --model`."
    )
    return "\n".join([f"Cannot translate {count(len(translation.problems), 'part')} of the model:", *lines, advice])


def _how_to_finish(result: Port, checkpoint: Checkpoint, name: str) -> str:
    model, mapping = result.folder / MODEL_FILE, result.folder / MAPPING_FILE
    return (
        f"UNFINISHED. Wrote {result.folder}, but the file does not hold the maths of "
        f"{some(result.unfinished, _MAX_LISTED)}. Each has a class in {model}, with its weights and settings. Either:\n"
        "  - port again with --force and --tf-model file.py:build, which traces the layers' own code. For a Lambda "
        "in a file that you trust, --allow-code is enough; or\n"
        "  - write each `forward`. Where TensorFlow can run the model, check them with:\n"
        f"    tf2torch verify {checkpoint.location} --mapping {mapping} --model {model}:{name}"
    )


def _verify(result: Port, checkpoint: Checkpoint, draft: Path, name: str, recording: dict[str, Any]) -> None:
    weights = draft / WEIGHTS_FILE
    missing = [package for package in ("tensorflow", "torch") if find_spec(package) is None]
    try:
        if missing:
            raise Tf2TorchError(f"That needs {' and '.join(missing)}. Run: pip install {' '.join(missing)}")
        from tf2torch.api.verify import verify

        with _own_modules():
            result.report = with_flags(verify)(
                checkpoint,
                draft / MAPPING_FILE,
                f"{draft / MODEL_FILE}:{name}",
                weights=weights if weights.exists() else None,
                **recording,
            )
    except Tf2TorchError as error:
        _mark(draft, "UNVERIFIED: it was not compared with TensorFlow", "pending")
        cause = str(error).replace(str(draft), str(result.folder))
        result.ok, result.summary = bool(missing), f"UNVERIFIED. Wrote {result.folder}, but cannot check it. {cause}"
        return
    result.report.model, result.ok = f"{result.folder / MODEL_FILE}:{name}", result.report.ok
    (draft / REPORT_FILE).write_text(result.report.as_html(), encoding="utf-8")
    result.summary = (
        f"Wrote {result.folder / MODEL_FILE}. In its folder, `from model import load` gives the verified model."
    )
    if not result.ok and result.random_outputs:
        _mark(draft, "UNVERIFIED: it draws random numbers, and differs from TensorFlow", "pending")
        result.summary = (
            f"UNVERIFIED. Wrote {result.folder}, but the model draws random numbers, which may be why it differs. "
            "Port the parts before and after that with --output-tensor and --input-tensor."
        )
    elif not result.ok:
        _mark(draft, f"FAILED verification: see {REPORT_FILE}", "failed")
        weights.unlink(missing_ok=True)
        result.summary = (
            f"FAILED. Wrote the code in {result.folder}, and held back the weights. Correct {MODEL_FILE}, and then:\n"
            f"  tf2torch migrate {checkpoint.location} --mapping {result.folder / MAPPING_FILE} "
            f"--model {result.report.model} -o {result.folder / WEIGHTS_FILE}"
        )
    elif result.is_quantized:
        _state_error(result, draft, result.report.probes[0].error or 0)


def _state_error(result: Port, draft: Path, error: float) -> None:
    stated = f"This is the float model. Its outputs differ from the quantised model's by {error:.2g} (relative L2)."
    result.summary += f"\n{stated}"
    if error > 1:
        _mark(draft, f"UNVERIFIED: its outputs differ from the quantised model's by {error:.2g}", "pending")
        result.ok = False
        result.summary = (
            f"UNVERIFIED. Wrote {result.folder}, whose layers are right. {stated} That is no likeness. TFLite clamps "
            "values outside the range that the model was calibrated for, so port again with --input and typical data."
        )


def _mark(folder: Path, warning: str, verification: str) -> None:
    """The files may be passed on without the message that came with them."""
    model, mapping = folder / MODEL_FILE, folder / MAPPING_FILE
    model.write_text(f"# {warning}.\n{model.read_text(encoding='utf-8')}", encoding="utf-8")
    mapping.write_text(f"{mapping.read_text(encoding='utf-8')}\nverification: {verification}\n", encoding="utf-8")


@contextmanager
def _own_modules() -> Iterator[None]:
    """Every port has modules of the same names, and the caller may have imported those of another."""
    names, path, writes = ("model", LAYERS_MODULE), list(sys.path), sys.dont_write_bytecode
    theirs = {name: sys.modules.pop(name) for name in names if name in sys.modules}
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        sys.path[:], sys.dont_write_bytecode = path, writes
        for name in names:
            sys.modules.pop(name, None)
        sys.modules.update(theirs)


def _mapping(checkpoint: Checkpoint, translation: Translation, rendering: Rendering, notes: list[str]) -> str:
    rules = cast(list[FlatRule], rendering.rules)
    used = meaning_of(flat_document(rules), checkpoint).used
    unused = [tensor for tensor in checkpoint.tensors.values() if tensor.role == "weight" and tensor not in used]
    if left := [tensor.path for tensor in unused if tensor not in translation.written]:
        notes.append(f"The outputs do not depend on {count(len(left), 'weight')}, left behind: {some(left)}.")
    learned = [t for t in checkpoint.tensors.values() if t.role == "preprocessing" and t not in used]
    if learned:
        rendering.files[LEARNED_FILE] = learned_file(learned)
        notes.append(
            f"{LEARNED_FILE} has what preprocessing learned and the weights do not hold. Any of it that the port needs "
            f"is written into the code: {some((tensor.path for tensor in learned), 24)}."
        )
    outputs = translation.outputs
    if 0 < len(random := translation.random_outputs) < len(outputs):
        notes.append(f"The output {some(random)} depends on random numbers, and so was not compared.")
    numeric = {name: value for name, value in outputs.items() if value.dtype != "string"}
    interface = Interface(
        {name: _link(str(at), value, is_input=True) for at, (name, value) in enumerate(translation.inputs.items())},
        {name: _link(name if len(outputs) > 1 else WHOLE, value) for name, value in numeric.items()}
        | dict.fromkeys(random if len(random) < len(outputs) else (), Link(absent=True)),
    )
    proposal = Proposal(rules, ignore=[tensor.path for tensor in (*unused, *learned)])
    return f"{write_mapping(proposal, checkpoint)}\n{interface.as_yaml()}\n"


def _link(place: str, value: Value, is_input: bool = False) -> Link:
    layout = SAME
    if value.permuted:
        pattern = " -> ".join(" ".join(f"d{axis}" for axis in axes) for axes in (range(value.rank), value.order))
        layout = CHANNELS_FIRST if value.permuted == channels_first_order(value.rank) else pattern
    # Integers are stated too, or the verifier may settle on feeding them as floats, which round large ids.
    is_stated = is_input and (held_as(value.dtype) != value.dtype or value.dtype == "int64")
    return Link(to=place, layout=layout, dtype=held_as(value.dtype) if is_stated else None)
