"""Migrate and verify a small CenterNet, find a planted fault, and port a classifier with no code.

examples:
  tf2torch demo
  tf2torch demo --keep demo/
"""

import argparse
import os
import sys
from pathlib import Path

from tf2torch.cli import options
from tf2torch.cli.tree import format_line
from tf2torch.common.errors import Tf2TorchError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "leave the checkpoint and the result in this new folder"
    options.takes_path(parser.add_argument("--keep", metavar="DIR", type=Path, help=text))


def run(arguments: argparse.Namespace) -> None:
    from contextlib import nullcontext
    from tempfile import TemporaryDirectory

    from tf2torch.api.demo import run_demo

    keep = arguments.keep
    if keep and os.path.lexists(keep) and (not keep.is_dir() or any(keep.iterdir())):
        raise Tf2TorchError(f"{keep} is not an empty folder. Name a new folder.")
    with nullcontext(keep) if keep else TemporaryDirectory() as folder:
        for line in run_demo(Path(folder)):
            print(line if isinstance(line, str) else format_line(line, sys.stdout), flush=True)
