"""Options that several commands share."""

import argparse
from typing import Any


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


def model_from(arguments: argparse.Namespace, shapes_only: bool = True) -> Any:
    """The model that `--model` names."""
    from tf2torch.common.errors import Tf2TorchError
    from tf2torch.frontends.torch.spec import build_model

    if arguments.model is None:
        if arguments.model_args is not None:
            raise Tf2TorchError("--model-args needs --model.")
        return None
    return build_model(arguments.model, arguments.model_args, shapes_only=shapes_only)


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
