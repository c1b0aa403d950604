"""How to infer a mapping, for `map` and for `migrate` without one."""

from __future__ import annotations

import argparse
import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

from tf2torch.cli import options
from tf2torch.cli.record_options import add_record_options, record_options

if TYPE_CHECKING:
    from tf2torch.inference.result import Inference


def add_infer_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("inferring the mapping")
    text = "pair this layer or subtree of the source with this torch module; may be repeated"
    group.add_argument("--hint", metavar="FROM=TO", action="append", default=[], help=text)
    options.takes_path(group.add_argument("--trace", help="use this recording, so that TensorFlow is not needed"))
    group.add_argument("--weights-only", action="store_true", help="run no model: pair by names and shapes, unverified")
    add_record_options(parser)


def asks_to_infer(arguments: argparse.Namespace) -> bool:
    return any([arguments.hint, arguments.trace, arguments.weights_only, *record_options(arguments).values()])


def infer(arguments: argparse.Namespace, source: Any, model: Any, output: Any, like: str | None = None) -> Inference:
    from tf2torch.api.inferring import infer_for

    chosen = {name: getattr(arguments, name) for name in ("trace", "weights_only", "ema", "force")}
    with redirect_stdout(sys.stderr):  # models may print
        return infer_for(
            source, model, output, like=like, hints=arguments.hint, recording=record_options(arguments), **chosen
        )
