"""Compare a torch model with the TensorFlow one, and name the first wrong layer, its cause and the fix.

examples:
  tf2torch verify saved_model/ --mapping net.yaml --model net.py:Net
  tf2torch verify model.h5 --mapping net.yaml --model net.py:Net --weights net.safetensors --html report.html
  tf2torch verify ckpt/ --mapping net.yaml --model net.py:Net --trace net.trace
"""

import argparse
from pathlib import Path

from tf2torch.cli import options
from tf2torch.cli.options import add_record_options, record_options
from tf2torch.common.errors import Tf2TorchError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser)
    options.add_mapping(parser)
    options.add_model(parser, "the torch model")
    options.takes_path(parser.add_argument("--weights", metavar="OUT", help="verify this file, as migrate wrote it"))
    parser.add_argument("--as-is", action="store_true", help="keep the weights and the mode that the model comes with")
    parser.add_argument("--ema", action="store_true", help="take the weights' moving averages")
    options.takes_path(parser.add_argument("--trace", help="use this recording, so that TensorFlow is not needed"))
    add_record_options(parser)
    parser.add_argument("--all", action="store_true", help="list every layer")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    options.takes_path(parser.add_argument("--html", metavar="FILE", type=Path, help="also write it as a web page"))
    parser.add_argument("--force", action="store_true", help="replace FILE if it exists")


def run(arguments: argparse.Namespace) -> int:
    import json
    import sys
    from contextlib import ExitStack, redirect_stdout

    from tf2torch.api.verifying import verify_model
    from tf2torch.frontends.torch.spec import build_model
    from tf2torch.mapping import load_mapping
    from tf2torch.readers import open_source
    from tf2torch.verification.report.text import as_text
    from tf2torch.writers.changes import Changes, files_named

    if arguments.model is None:
        raise Tf2TorchError("verify needs the torch model. Pass --model file.py:name.")
    with ExitStack() as stack, redirect_stdout(sys.stderr):  # models may print
        checkpoint = stack.enter_context(open_source(arguments.source))
        model = build_model(arguments.model, arguments.model_args)
        document = load_mapping(arguments.mapping)
        chosen = {name: getattr(arguments, name) for name in ("weights", "as_is", "trace", "ema")}
        page = None
        if arguments.html:
            inputs = [*checkpoint.files, *document.files]
            inputs += files_named(arguments.model, arguments.trace, arguments.input, arguments.tf_model)
            if arguments.weights:
                chosen["weights"] = stack.enter_context(open_source(arguments.weights))
                inputs += chosen["weights"].files
            page = Changes.to_file(arguments.html, inputs, arguments.force)
            page.check()
        report = verify_model(checkpoint, document, model, recording=record_options(arguments), **chosen)
    print(json.dumps(report.as_json()) if arguments.json else as_text(report, arguments.all))
    if page:
        with page.writing() as temporary:
            temporary.write_text(report.as_html(), encoding="utf-8")
    return 0 if report.ok else 1
