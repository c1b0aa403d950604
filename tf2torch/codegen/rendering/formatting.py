"""Lay out generated code as ruff does."""

import subprocess

from ruff.__main__ import find_ruff_bin

from tf2torch.common.errors import Tf2TorchError

LINE_LENGTH = 120


def formatted(text: str, sort_imports: bool = False) -> str:
    if sort_imports:
        text = _ruff(text, "check", "--select=I", "--fix-only", "--quiet")
    return _ruff(text, "format")


def _ruff(text: str, *arguments: str) -> str:
    command = [find_ruff_bin(), *arguments, "--isolated", "--no-cache", f"--line-length={LINE_LENGTH}", "-"]
    done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", check=False)
    if done.returncode:
        raise Tf2TorchError(f"ruff could not format the generated code: {done.stderr.strip()}")
    return done.stdout


def docstring(lines: list[str], indent: str = "") -> str:
    """Text from the model's file may be among the lines, so whatever could end the string is escaped."""
    escaped = [line.encode("unicode_escape").decode("ascii").replace('"', '\\"') for line in lines]
    if len(lines) == 1:
        return f'{indent}"""{escaped[0]}"""'
    rest = "".join(f"{indent}{line}\n" if line else "\n" for line in escaped[1:])
    return f'{indent}"""{escaped[0]}\n{rest}{indent}"""'
