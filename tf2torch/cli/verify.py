"""Compare a torch model with the TensorFlow one, and name the first wrong layer, its cause and the fix.

examples:
  tf2torch verify saved_model/ --mapping net.yaml --model net.py:Net
  tf2torch verify model.h5 --mapping net.yaml --model net.py:Net --weights net.safetensors --html report.html
  tf2torch verify ckpt/ --mapping net.yaml --model net.py:Net --trace net.trace
"""

import argparse
from pathlib import Path

from tf2torch.cli import options
from tf2torch.cli.options import add_record_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser)
    options.add_mapping(parser)
    options.add_model(parser, "the torch model")
    options.takes_path(parser.add_argument("--weights", metavar="OUT", help="verify this file, as migrate wrote it"))
    parser.add_argument("--as-is", action="store_true", help="keep the weights and the mode that the model comes with")
    parser.add_argument("--ema", action="store_true", help="take the weights' moving averages")
    options.takes_path(parser.add_argument("--trace", help="use this recording, so that TensorFlow is not needed"))
    add_record_options(parser)
    parser.add_argument("--strict", action="store_true", help="fail a pass that has a condition or anything untested")
    parser.add_argument("--all", action="store_true", help="list every layer")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    options.takes_path(parser.add_argument("--html", metavar="FILE", type=Path, help="also write it as a web page"))
    parser.add_argument("--force", action="store_true", help="replace FILE if it exists")


def run(arguments: argparse.Namespace) -> int:
    import json
    import sys
    from contextlib import redirect_stdout

    from tf2torch.api.keywords import with_flags
    from tf2torch.api.verify import verify
    from tf2torch.verification.report.text import as_text

    with redirect_stdout(sys.stderr):  # models may print
        report = with_flags(verify)(**options.keywords_for(verify, arguments))
    print(json.dumps(report.as_json()) if arguments.json else as_text(report, arguments.all))
    return 0 if report.ok else 1
