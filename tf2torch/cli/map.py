"""Write the mapping from a source to a torch model, and verify it.

examples:
  tf2torch map model.keras --model net.py:Net -o net.yaml
  tf2torch map saved_model/ --model net.py:Net -o net.yaml --hint head/size=wh
  tf2torch map base.h5 --like published_port.pth -o net.yaml
"""

import argparse
import sys
from contextlib import redirect_stdout

from tf2torch.cli import options
from tf2torch.cli.options import add_infer_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser)
    options.add_model(parser, "the torch model")
    text = "the weights of an existing port of SOURCE; pairs by their values, and needs neither framework"
    options.takes_path(parser.add_argument("--like", metavar="TORCH_CHECKPOINT", help=text))
    options.takes_path(parser.add_argument("-o", "--output", required=True, metavar="M", help="the mapping to write"))
    parser.add_argument("--ema", action="store_true", help="take the weights' moving averages")
    parser.add_argument("--force", action="store_true", help="replace M if it exists")
    text = "fail if the pass has a condition, or leaves a layer, an output or a choice unchecked"
    parser.add_argument("--strict", action="store_true", help=text)
    add_infer_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from tf2torch.api.infer_mapping import infer_mapping
    from tf2torch.api.keywords import with_flags

    with redirect_stdout(sys.stderr):  # models may print
        result = with_flags(infer_mapping)(**options.keywords_for(infer_mapping, arguments))
    print(result)
    return 0 if result else 1
