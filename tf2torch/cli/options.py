"""Arguments that several commands share."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tf2torch.common.recording_options import RecordingOptions


def takes_path(action: argparse.Action) -> None:
    """Have shell completion offer file names."""
    action.completes_paths = True  # type: ignore[attr-defined]


def add_source(parser: argparse.ArgumentParser, default: str | None = ".") -> None:
    text = "a file, a folder, a checkpoint's prefix, an archive or a URL (default: this folder)"
    takes_path(parser.add_argument("source", nargs="?", default=default, metavar="SOURCE", help=text))


def add_mapping(parser: argparse.ArgumentParser, default: str = "") -> None:
    text = "a YAML file, or the name of a shipped mapping" + (f" (default: {default})" if default else "")
    takes_path(parser.add_argument("--mapping", required=not default, metavar="M", help=text))


def add_model(parser: argparse.ArgumentParser, purpose: str) -> None:
    text = f"{purpose}: package.module:name, file.py:name or hf:NAME_OR_DIR"
    takes_path(parser.add_argument("--model", metavar="SPEC", help=text))
    parser.add_argument("--model-args", metavar="JSON", type=json_object, help="arguments for the model")


def model_from(arguments: argparse.Namespace) -> Any:
    """The model that `--model` names."""
    from tf2torch.api.arguments import torch_model

    return torch_model(arguments.model, arguments.model_args, shapes_only=True)


def json_object(text: str) -> Any:
    import json

    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict | list):
        raise argparse.ArgumentTypeError(f"""{text} is not a JSON object, such as '{{"width": 8}}'""")
    return value


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number from 1 up")
    return int(text)


def add_record_options(parser: argparse.ArgumentParser, runs: bool = True) -> None:
    group = parser.add_argument_group(f"{'running' if runs else 'choosing'} the TensorFlow model")
    if runs:
        text = "a .npy or .npz file, in TensorFlow's layout (default: seeded random values)"
        takes_path(group.add_argument("--input", dest="inputs", metavar="FILE", help=text))
    text = "of a seeded input, such as 1,64,64,3; repeat it for several inputs"
    group.add_argument("--input-shape", metavar="SHAPE", type=_shape, action="append", help=text)
    text = "code that builds the model, if SOURCE holds only weights: package.module:name or file.py:name"
    takes_path(group.add_argument("--tf-model", metavar="SPEC", help=text))
    group.add_argument("--tf-model-args", metavar="JSON", type=json_object, help="arguments for that code")
    text = "feed a graph at this tensor, and leave out what comes before it; may be repeated"
    group.add_argument("--input-tensor", dest="input_tensors", metavar="NAME", action="append", help=text)
    text = "a graph's output, where the one found is wrong; may be repeated"
    group.add_argument("--output-tensor", dest="outputs", metavar="NAME", action="append", help=text)
    group.add_argument("--signature", metavar="NAME", help="of a SavedModel (default: serving_default)")
    if runs:
        group.add_argument("--seed", metavar="N", type=int, default=0, help="for the random inputs (default: 0)")
    text = "let code inside the model file run, such as Lambda layers; only for files that you trust"
    group.add_argument("--allow-code", action="store_true", help=text)


def recording_from(arguments: argparse.Namespace) -> RecordingOptions:
    from tf2torch.common.recording_options import RecordingOptions

    return RecordingOptions(**keywords_for(RecordingOptions, arguments))


def _shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[,x×]\s*", text.strip("()[], "))
    if not all(size.isdecimal() and int(size) for size in sizes):
        raise argparse.ArgumentTypeError(f"{text} is not a shape, such as 1,64,64,3")
    return tuple(map(int, sizes))


def add_infer_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("inferring the mapping")
    text = "pair this layer or subtree of the source with this torch module; may be repeated"
    group.add_argument("--hint", dest="hints", metavar="FROM=TO", action="append", default=[], help=text)
    takes_path(group.add_argument("--trace", help="use this recording, so that TensorFlow is not needed"))
    group.add_argument("--weights-only", action="store_true", help="run no model: pair by names and shapes, unverified")
    add_record_options(parser)


def keywords_for(verb: Callable[..., Any], arguments: argparse.Namespace) -> dict[str, Any]:
    """Each argument is stored under the name of the verb's parameter."""
    from inspect import signature

    return {name: getattr(arguments, name) for name in signature(verb).parameters if name in arguments}
