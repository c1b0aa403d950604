"""Show the keys, layers or ops of a source, or the keys of a torch model.

examples:
  tf2torch tree ckpt/ --depth 2
  tf2torch tree ckpt/ --match 'head/**' -o keys.txt
  tf2torch tree --model net.py:Net
  tf2torch tree net.h5 --layers
  tf2torch tree frozen.pb --ops --match Softmax
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from tf2torch.cli import options
from tf2torch.cli.terminal import styled, warn
from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.text import nearest, printable

if TYPE_CHECKING:
    from tf2torch.checkpoint import Checkpoint
    from tf2torch.listing.keys import Line

_GRAPH_OPTIONS = ("tf_model", "tf_model_args", "signature", "outputs", "input_shape")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser, default=None)
    view = parser.add_mutually_exclusive_group()
    view.add_argument("--layers", action="store_true", help="show each layer's kind, settings, inputs and output shape")
    view.add_argument("--ops", action="store_true", help="list the graph's tensors, to choose inputs and outputs from")
    parser.add_argument("--depth", type=options.positive, metavar="N", help="show only N levels")
    parser.add_argument("--match", metavar="GLOB", help="show only matching paths or names")
    parser.add_argument("--all", action="store_true", help="also list optimizer and training state, or constant ops")
    parser.add_argument("--expand", action="store_true", help="do not fold what repeats")
    parser.add_argument("--json", action="store_true", help="everything, for programs to read")
    options.takes_path(parser.add_argument("-o", "--output", metavar="FILE", type=Path, help="write to a file"))
    parser.add_argument("--force", action="store_true", help="replace FILE if it exists")
    options.add_model(parser, "show this torch model")
    options.add_record_options(parser, runs=False)


def run(arguments: argparse.Namespace) -> None:
    from contextlib import ExitStack

    from tf2torch.readers import open_source

    shows_graph = arguments.layers or arguments.ops
    if shows_graph and (arguments.model or arguments.model_args or arguments.depth):
        raise Tf2TorchError("--model and --depth have no use with --layers or --ops. Leave them out.")
    with ExitStack() as stack:
        sides: list[Checkpoint] = []
        if arguments.source is not None or arguments.model is None:
            sides.append(stack.enter_context(open_source(arguments.source or ".")))
            for note in sides[0].damage if shows_graph else (*sides[0].notes, *sides[0].damage):
                warn(note)
        if arguments.model or arguments.model_args:
            from tf2torch.frontends.torch.state import as_listing

            sides.append(as_listing(options.model_from(arguments), arguments.model))
        if shows_graph:
            text = _graph_text(sides[0], arguments)
        elif any(getattr(arguments, name) for name in _GRAPH_OPTIONS):
            raise Tf2TorchError("The options that choose a TensorFlow model need --layers or --ops.")
        else:
            text = _json(sides, arguments) if arguments.json else _text(sides, arguments)

    if arguments.output is None:
        print(text)
        return
    from tf2torch.writers.changes import Changes, files_named

    inputs = [*(file for side in sides for file in side.files), *files_named(arguments.model)]
    inputs += files_named(arguments.tf_model)
    changes = Changes.to_file(arguments.output, inputs, arguments.force)
    changes.check()
    with changes.writing() as temporary:
        temporary.write_text(text + "\n", encoding="utf-8")


def _graph_text(checkpoint: Checkpoint, arguments: argparse.Namespace) -> str:
    import json
    from contextlib import redirect_stdout

    from tf2torch.importers import dispatch
    from tf2torch.listing import graphs

    make_graph = dispatch.layers_to_show if arguments.layers else dispatch.candidate_graph
    with redirect_stdout(sys.stderr):  # the user's model may print
        graph = make_graph(checkpoint, options.recording_from(arguments))
    for note in graph.notes:
        warn(note)
    if arguments.json:
        return json.dumps(graphs.as_json(graph, "layers" if arguments.layers else "ops", arguments.match))
    if arguments.layers:
        lines = graphs.layer_lines(graph, arguments.match, arguments.expand)
    else:
        lines = graphs.op_lines(graph, arguments.match, arguments.all)
    if not lines and arguments.match:
        raise Tf2TorchError(f"No name or kind matches {arguments.match}. Put * for any text, as in '*conv*'.")
    return "\n".join(lines)


def _json(sides: list[Checkpoint], arguments: argparse.Namespace) -> str:
    import json

    from tf2torch.listing import keys

    first, *model = (keys.as_json(side, keys.matching(side, arguments.match)) for side in sides)
    return json.dumps({**first, "model": model[0]} if model else first)


def _text(sides: list[Checkpoint], arguments: argparse.Namespace) -> str:
    from tf2torch.listing import keys

    chosen = [(side, tensors) for side in sides if (tensors := keys.matching(side, arguments.match))]
    if not chosen and arguments.match:
        raise Tf2TorchError(f"No path matches {arguments.match}. {_hint(sides, arguments.match)}")
    blocks = []
    for side, tensors in chosen or [(side, []) for side in sides]:
        only_state = bool(arguments.match) and all(tensor.role != "weight" for tensor in tensors)
        lines = keys.as_lines(
            side,
            tensors,
            depth=arguments.depth,
            everything=arguments.all or only_state,
            fold=not arguments.expand,
        )
        blocks.append("\n".join(format_line(line, None if arguments.output else sys.stdout) for line in lines))
    return "\n\n".join(blocks)


def _hint(sides: list[Checkpoint], glob: str) -> str:
    """Suggest only what would match."""
    from tf2torch.listing import keys

    word = glob.strip("*")
    if any(keys.matching(side, f"*{word}*") for side in sides):
        return f"Try '*{word}*'."
    paths = [(path, side.separator) for side in sides for path in side.tensors]
    close = nearest(word, (name for path, edge in paths for name in (path, *path.split(edge))))
    return f"Nearest: {', '.join(close)}." if close else "Leave out --match to see the paths."


def format_line(line: Line, stream: TextIO | None) -> str:
    parts = (
        styled(printable(line.path), "bold", stream),
        styled(printable(f"({line.name})" if line.name else ""), "cyan", stream),
        styled(printable(line.detail), "dim", stream),
    )
    return "  " * line.indent + "  ".join(filter(None, parts))
