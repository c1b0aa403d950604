"""Write a TensorFlow model as PyTorch code, with its weights, and verify it.

examples:
  tf2torch port model.h5 -o net/
  tf2torch port saved_model/ -o net/ --name Detector
  tf2torch port frozen.pb -o net/ --input-tensor image --output-tensor scores
"""

import argparse

from tf2torch.cli import options
from tf2torch.cli.terminal import warn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser)
    options.takes_path(parser.add_argument("-o", "--output", required=True, metavar="DIR", help="the folder to write"))
    parser.add_argument("--name", metavar="CLASS", default="Model", help="of the model's class (default: Model)")
    parser.add_argument("--force", action="store_true", help="replace an earlier port in DIR")
    options.add_record_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from tf2torch.api.keywords import with_flags
    from tf2torch.api.port import port

    result = with_flags(port)(**options.keywords_for(port, arguments))
    for note in result.notes:
        warn(note)
    print(result)
    return 0 if result else 1
