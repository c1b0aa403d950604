"""The command line. It uses argparse, and commands import what they need when they run: start-up
time is most of what `tree` costs."""

import argparse
import gc
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from tf2torch import __version__
from tf2torch.cli.terminal import FAILURES, report_failure, sturdy, warn

_COMMANDS = ("port", "tree", "map", "migrate", "verify", "record", "diff", "mappings", "demo", "completion")


def make_parser(names: Sequence[str] = _COMMANDS) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tf2torch",
        description="Move trained weights from TensorFlow to PyTorch.",
        epilog="Exit status: 0 done, 1 a check failed, 2 could not run.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"tf2torch {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command")
    for name in names:
        command = import_module(f"tf2torch.cli.{name}")
        summary, _, examples = (command.__doc__ or "").partition("\n")
        subparser = commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=examples.strip("\n"),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # or a new flag could break a script that shortens an old one
        )
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run, subparser=subparser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    owns_process = argv is None
    argv = sys.argv[1:] if argv is None else argv
    # Building every command's parser would slow the start of each.
    parser = make_parser(argv[:1] if argv and argv[0] in _COMMANDS else _COMMANDS)
    arguments, unknown = parser.parse_known_args(argv, argparse.Namespace(owns_process=owns_process))
    if unknown:
        _refuse(unknown, arguments.subparser if arguments.command else parser)
    if arguments.command is None:
        parser.print_help(sys.stderr)
        return 2
    try:
        status: int = arguments.run(arguments) or 0
        sys.stdout.flush()
    except FAILURES as error:
        return report_failure(error)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
        warn(f"{error.filename or 'Cannot go on'}: {error.strerror or error}.", "Error")
        return 2
    return status


def _refuse(unknown: list[str], parser: argparse.ArgumentParser) -> NoReturn:
    """argparse would show the usage of `tf2torch`, which has none of the command's flags."""
    from tf2torch.common.text import nearest

    flags = [flag for action in parser._actions for flag in action.option_strings]
    close = [flag for word in unknown if word.startswith("--") for flag in nearest(word.partition("=")[0], flags, 1)]
    parser.error(f"unrecognized arguments: {' '.join(unknown)}" + (f". Did you mean {close[0]}?" if close else ""))


def run() -> NoReturn:
    """The entry point of the installed command."""
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _interrupt)
    sys.stdout, sys.stderr = sturdy(sys.stdout), sturdy(sys.stderr)
    gc.set_threshold(200_000)  # what we allocate stays alive, so frequent collections only cost time
    status = main()
    gc.freeze()  # or Python searches every object for cycles, several times, as it exits
    sys.exit(status)


def _interrupt(number: int, _: object) -> NoReturn:
    signal.signal(number, signal.SIG_IGN)  # a second Ctrl-C must not cut the clean-up short
    raise KeyboardInterrupt
