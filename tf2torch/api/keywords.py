"""What Python callers see of a verb: its keywords, in its signature and in its messages.

Messages throughout the package name the command line's flags. `public` rewords them as they leave for Python.
"""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import fields
from functools import partial, wraps
from typing import Any, TypeVar, cast

from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.recording_options import RecordingOptions
from tf2torch.common.text import nearest, printable

_Verb = TypeVar("_Verb", bound=Callable[..., Any])

_SWITCHES = ["as_is", "dry_run", "ema", "force", "optimizer", "resume", "weights_only", "with_context"]
_SWITCHES += ["strict", "verify"]
_SWITCHES += [field.name for field in fields(RecordingOptions) if field.default is False]
_OTHERS = ["dtype", "extra", "html", "like", "mapping", "max_shard_size", "model", "model_args", "output"]
_OTHERS += ["adapter", "lora", "lora_alpha", "name"]
_OTHERS += ["tensor_parallel", "trace", "weights", "wrap", *(field.name for field in fields(RecordingOptions))]
KEYWORDS = {f"--{name.replace('_', '-')}": name for name in _SWITCHES + _OTHERS} | {
    "-o": "output",
    "--hint": "hints",
    "--input": "inputs",
    "--input-tensor": "input_tensors",
    "--optimizer-args": "optimizer",
    "--output-tensor": "outputs",
}
# A flag is a whole word. It may be followed by a placeholder, an example of JSON or a hint.
_FLAG = r"""(?<![^\s(])(?P<tick>`?)(?P<flag>--[a-z][a-z-]*|-o)
    (?:\ (?:SPEC|FILE|JSON|KEY)|\ '(?P<json>\{.*?\})'|(?<=hint)\ (?P<hint>[^\s'`]+=[^\s'`]*\w))?
    (?P=tick)(?=[.,;:)]*(?:\s|$))"""
_ABOUT_A_COMMAND = r"`tf2torch\ [^.\n]*"
# The attributes of results that hold messages, and those that hold further results.
_MESSAGES = ("notes", "warnings", "failure", "fix", "verdict", "_how_to_decide")
_PARTS = ("inference", "report", "trial", "layers", "outputs")


def public(verb: _Verb) -> _Verb:
    """A verb that takes `**recording` accepts the fields of `RecordingOptions` there, and nothing else."""
    signature = inspect.signature(verb)
    parameters = list(signature.parameters.values())
    if parameters[-1].kind is inspect.Parameter.VAR_KEYWORD:
        parameters[-1:] = [
            inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.type)
            for field in fields(RecordingOptions)
        ]
    names = [parameter.name for parameter in parameters]

    @wraps(verb)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if unknown := [name for name in keywords if name not in names]:
            advice = "".join(f". Did you mean {name!r}?" for name in nearest(unknown[0], names, 1))
            raise TypeError(f"{verb.__name__}() got an unexpected keyword argument {unknown[0]!r}{advice}")
        reword = partial(in_keywords, given=[*arguments, *keywords.values()])
        try:
            result = verb(*arguments, **keywords)
        except BaseException as error:
            if isinstance(error, Tf2TorchError):
                error.args = _reworded(error.args, reword)
            if notes := getattr(error, "__notes__", None):  # an interruption also says how to go on
                notes[:] = map(reword, notes)
            raise
        _reword_result(result, reword)
        if verdict := getattr(result, "__dict__", {}).get("verdict"):  # a script may never look at the result
            log([verdict], *arguments, *keywords.values())
        return result

    call.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return cast(_Verb, call)


def with_flags(verb: _Verb) -> _Verb:
    """The verb for the command line, whose messages stay as they were written."""
    return cast(_Verb, inspect.unwrap(verb))


def in_keywords(message: str, given: Iterable[object] = ()) -> str:
    """The message with keywords for flags. Text that the caller has `given`, such as a path, stays as it is."""
    if "--" not in message and "-o" not in message:
        return message
    theirs = sorted({text for value in given for text in _texts(value) if "-" in text}, key=len, reverse=True)
    spelt_like_a_flag = [text for text in theirs if re.search(_FLAG, text, re.VERBOSE)]
    pattern = "|".join([*map(re.escape, spelt_like_a_flag), _ABOUT_A_COMMAND, _FLAG])
    return re.sub(pattern, _keyword, message, flags=re.VERBOSE)


def log(notes: Iterable[str], *given: object) -> None:
    import logging

    for note in notes:
        logging.getLogger("tf2torch").warning("%s", printable(in_keywords(note, given)))


def _texts(value: object) -> list[str]:
    """A message may show a path whole, or any one part of it."""
    if isinstance(value, list | tuple):
        return [item for item in value if isinstance(item, str)]
    value = getattr(value, "location", value)
    if not isinstance(value, str | os.PathLike):
        return []
    path = os.fsdecode(value)
    return [path, *path.split(os.sep), os.path.splitext(os.path.basename(path))[0]]


def _keyword(match: re.Match[str]) -> str:
    name = KEYWORDS.get(match["flag"] or "")
    if name is None:
        return match[0]
    if match["hint"]:
        return f"`{name}={[match['hint']]}`"
    if match["json"]:
        return f"`{name}={match['json'].replace(': false', ': False').replace(': true', ': True')}`"
    return f"`{name}=True`" if match["flag"][2:].replace("-", "_") in _SWITCHES else f"`{name}`"


def _reworded(value: Any, reword: Callable[[str], str]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_reworded(item, reword) for item in value)
    return reword(value) if isinstance(value, str) else value


def _reword_result(result: object, reword: Callable[[str], str]) -> None:
    attributes = getattr(result, "__dict__", {})
    for name in attributes.keys() & _MESSAGES:
        attributes[name] = _reworded(attributes[name], reword)
    for name in attributes.keys() & _PARTS:
        for part in attributes[name] if isinstance(attributes[name], list) else [attributes[name]]:
            _reword_result(part, reword)
