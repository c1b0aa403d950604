"""Import TensorFlow and Keras when they are needed, and keep their noise from the user."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.extras import require


@cache
def tensorflow() -> Any:
    with silenced():
        module = require("tensorflow", "Recording a model")
        module.config.list_physical_devices()  # the search for a GPU logs too
    return module


def keras_package(name: str) -> Any:
    tensorflow()
    os.environ.setdefault("KERAS_BACKEND", "tensorflow")
    with silenced():
        module = require(name, "Recording this model")
    if (backend := module.backend.backend()) != "tensorflow":
        raise Tf2TorchError(f"Keras runs on {backend} here. Set KERAS_BACKEND=tensorflow to record a model.")
    return module


@contextmanager
def quiet_logger() -> Iterator[None]:
    """Deprecation warnings about the calls that we make are of no use to our user."""
    logger = tensorflow().get_logger()
    level = logger.level
    logger.setLevel("ERROR")
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def silenced() -> Iterator[None]:
    """The first messages come from C++, before TensorFlow reads its log level."""
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        sys.stderr.flush()
        os.dup2(saved, 2)
        os.close(saved)


def short_message(error: BaseException) -> str:
    """TensorFlow's and Keras's messages, without their stack traces and config dumps."""
    cause = error.__cause__ or error.__context__
    if hasattr(error, "error_code") and hasattr(cause, "error_code"):
        error = cause or error  # as the runtime raised it
    text = re.sub(r"\x1b\[\d+m|\{\{.*?\}\}|\[\[.*?\]\]", "", str(getattr(error, "message", error)))
    text = re.split(r"(Call arguments|Arguments) received|Original stack trace|Full object config", text)[0]
    lines = [line for line in text.splitlines() if not re.match(r'\s*(File "|in user code)| {8}', line)]
    text = " ".join(" ".join(lines).split()).rstrip(".") or type(error).__name__
    return (text if len(text) <= 400 else f"{text[:150]} … {text[-250:]}") + "."
