"""TensorFlow's regular expressions are RE2's. Spell them for Python's `re`, or refuse them."""

import re
import warnings

from tf2torch.codegen.registry import Unsupported

_SPACE = r"\t\n\f\r "  # RE2's \s has no vertical tab
_NAMED = {
    "alnum": "0-9A-Za-z", "alpha": "A-Za-z", "ascii": r"\x00-\x7f", "blank": r"\t ", "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9", "graph": "!-~", "lower": "a-z", "print": " -~", "punct": r"!-/:-@\[-`{-~", "space": r"\t-\r ",
    "upper": "A-Z", "word": r"\w", "xdigit": "0-9A-Fa-f",
}  # fmt: skip
_CLASS = r"\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]])*\]"
_PIECE = r"\\x\{\w+\}|\\."
_OUTSIDE = {r"\s": f"[{_SPACE}]", r"\S": f"[^{_SPACE}]", r"\z": r"\Z", "{,": r"\{,"}


def python_pattern(pattern: str) -> str:
    flags = re.findall(r"\(\?([a-zA-Z-]+)[:)]", pattern)
    # Python would fold only the case of ASCII letters.
    if any("i" in group for group in flags) and not pattern.isascii():
        raise _refused(pattern)
    outside = _OUTSIDE | ({} if any("m" in group for group in flags) else {"$": r"\Z"})

    def escape(piece: str) -> str:
        return f"\\U{int(piece[3:-1], 16):08x}" if piece.startswith(r"\x{") else piece

    def inside(match: re.Match[str]) -> str:
        if match[1] is not None:
            return _NAMED[match[1]]
        return {r"\s": _SPACE, r"\S": r"\x00-\x08\x0b\x0e-\x1f!-\U0010ffff", "[": r"\["}.get(match[0], escape(match[0]))

    def piece(match: re.Match[str]) -> str:
        if match[0].startswith("["):
            return "[" + re.sub(rf"\[:(\^?\w+):\]|{_PIECE}|\[", inside, match[0][1:], flags=re.DOTALL)
        return outside.get(match[0], escape(match[0]))

    try:
        spelled = re.sub(rf"{_CLASS}|{_PIECE}|\$|\{{,", piece, pattern, flags=re.DOTALL)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            re.compile(spelled, re.ASCII)
    except (KeyError, ValueError, re.error):
        raise _refused(pattern) from None
    return spelled


def python_replacement(rewrite: str) -> str:
    return re.sub(r"\\(.)", lambda match: rf"\g<{match[1]}>" if match[1].isdigit() else match[0], rewrite)


def _refused(pattern: str) -> Unsupported:
    return Unsupported(f"Python has no twin of its regular expression {pattern!r:.60}")
