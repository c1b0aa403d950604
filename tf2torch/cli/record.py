"""Run a TensorFlow model once and save every op's values, for `verify --trace`.

examples:
  tf2torch record saved_model/ -o net.trace
  tf2torch record net.keras -o net.trace --input images.npy
  tf2torch record ckpt/ -o net.trace --tf-model net.py:build --input-shape 1,64,64,3
"""

import argparse

from tf2torch.cli import options
from tf2torch.cli.options import add_record_options
from tf2torch.cli.terminal import warn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser)
    options.takes_path(parser.add_argument("-o", "--output", required=True, metavar="TRACE", help="the file to write"))
    parser.add_argument("--ema", action="store_true", help="take the weights' moving averages")
    parser.add_argument("--force", action="store_true", help="replace TRACE if it exists")
    add_record_options(parser)


def run(arguments: argparse.Namespace) -> None:
    from tf2torch.api.keywords import with_flags
    from tf2torch.api.record import notes_on, record
    from tf2torch.common.text import count, printable, size_text, some
    from tf2torch.frontends.trace import Trace
    from tf2torch.readers import open_source

    with open_source(arguments.source) as checkpoint:
        for note in checkpoint.notes:
            warn(note)
        arguments.source = checkpoint
        path = with_flags(record)(**options.keywords_for(record, arguments))
    trace = Trace(path)
    graph = trace.graph
    for note in notes_on(trace, checkpoint):
        warn(note)
    summary = f"Recorded {count(len(trace.ops), 'op')} and {count(len(trace.weights), 'weight')}"
    print(printable(f"{summary} in {path} ({size_text(path.stat().st_size)})."))
    for side, values in (("Inputs", graph.inputs), ("Outputs", graph.outputs)):
        print(printable(f"{side}: {some((f'{name} {trace.shapes[value]}' for name, value in values.items()), 8)}"))
