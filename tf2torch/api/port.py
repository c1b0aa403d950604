"""The verb `port`: write a torch model from a TensorFlow one, fill it through a mapping, and verify it."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from tf2torch.api.arguments import PathLike, opened
from tf2torch.api.keywords import public, with_flags
from tf2torch.api.migrate import migrate
from tf2torch.api.verify import verify
from tf2torch.checkpoint import Checkpoint
from tf2torch.codegen.rendering import Rendering, render
from tf2torch.codegen.rendering.model_file import WEIGHTS_FILE
from tf2torch.codegen.translate import translate
from tf2torch.codegen.translation import Translation
from tf2torch.codegen.values import Value
from tf2torch.common.errors import CheckError
from tf2torch.common.recording_options import RecordingOptions
from tf2torch.common.text import count, some
from tf2torch.importers.dispatch import layer_graph
from tf2torch.inference.proposal import FlatRule, Proposal, flat_document
from tf2torch.inference.writing import meaning_of, write_mapping
from tf2torch.plan.interface import CHANNELS_FIRST, SAME, WHOLE, Interface, Link
from tf2torch.verification.report import Report


@dataclass
class Port:
    """What `port` wrote. It is true unless the port is unfinished or failed verification."""

    folder: Path
    report: Report | None = None
    notes: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.report is None or self.report.ok


@public
def port(
    source: PathLike | Checkpoint, output: PathLike, *, name: str = "Model", force: bool = False, **recording: Any
) -> Port:
    """Write the source's model as PyTorch code in the folder `output`, with its weights, and verify it."""
    folder = Path(os.path.expanduser(output))
    with opened(source) as checkpoint:
        result = write_port(checkpoint, folder, name, RecordingOptions(**recording))
        model, weights = f"{folder / 'model.py'}:{name}", folder / WEIGHTS_FILE
        result.report = with_flags(verify)(
            checkpoint,
            folder / "mapping.yaml",
            model,
            weights=weights,
            html=folder / "report.html",
            force=True,
            **recording,
        )
    return result


def write_port(checkpoint: Checkpoint, folder: Path, name: str, options: RecordingOptions) -> Port:
    """All but the verification, so that neither framework is imported for a Keras or TFLite file."""
    graph = layer_graph(checkpoint, options)
    translation = translate(graph, checkpoint)
    if translation.problems:
        lines = (f"  {problem.name} ({problem.kind}): {problem.reason}." for problem in translation.problems)
        raise CheckError("\n".join(["Cannot translate:", *lines]))
    rendering = render(translation, name, Path(checkpoint.location).name)
    result = Port(folder, notes=[*graph.notes, *translation.notes])
    rendering.files["mapping.yaml"] = _mapping(checkpoint, translation, rendering, result.notes)
    folder.mkdir(parents=True, exist_ok=True)
    for file, text in rendering.files.items():
        (folder / file).write_text(text, encoding="utf-8")
    if rendering.rules:
        with_flags(migrate)(checkpoint, folder / "mapping.yaml", folder / WEIGHTS_FILE, force=True)
    return result


def _mapping(checkpoint: Checkpoint, translation: Translation, rendering: Rendering, notes: list[str]) -> str:
    rules = cast(list[FlatRule], rendering.rules)
    used = meaning_of(flat_document(rules), checkpoint).used
    unused = [path for path, tensor in checkpoint.tensors.items() if tensor.role == "weight" and tensor not in used]
    if unused:
        notes.append(f"The outputs do not depend on {count(len(unused), 'weight')}, left behind: {some(unused)}.")
    outputs = translation.outputs
    interface = Interface(
        {name: _link(str(position), value) for position, (name, value) in enumerate(translation.inputs.items())},
        {name: _link(name if len(outputs) > 1 else WHOLE, value) for name, value in outputs.items()},
    )
    return f"{write_mapping(Proposal(rules, ignore=unused), checkpoint)}\n{interface.as_yaml()}\n"


def _link(place: str, value: Value) -> Link:
    return Link(to=place, layout=CHANNELS_FIRST if value.permuted else SAME)
