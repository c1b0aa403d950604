"""Print a shell completion script.

examples:
  eval "$(tf2torch completion bash)"
  tf2torch completion zsh > "${fpath[1]}/_tf2torch"
  tf2torch completion fish > ~/.config/fish/completions/tf2torch.fish
"""

import argparse
from typing import Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "fish", "tcsh"))


def run(arguments: argparse.Namespace) -> None:
    import shtab

    from tf2torch.cli import make_parser

    def mark_paths(parser: Any) -> None:
        for action in parser._actions:
            if getattr(action, "completes_paths", False):
                action.complete = shtab.FILE
            if isinstance(action.choices, dict):
                for subparser in action.choices.values():
                    mark_paths(subparser)

    mark_paths(parser := make_parser())
    print(shtab.complete(parser, shell=arguments.shell))
