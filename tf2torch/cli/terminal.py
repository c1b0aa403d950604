"""Results go to stdout; progress, notes and errors go to stderr."""

import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TextIO

from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.text import printable

FAILURES = (Tf2TorchError, KeyboardInterrupt, MemoryError)
_INTERRUPTED = 130
_STYLES = {"bold": "1", "dim": "2", "red": "1;31", "cyan": "36"}


class _Pipe(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def sturdy(stream: TextIO | None) -> TextIO:
    """The same stream, on which neither an odd character nor `| head` can change what a command does or returns."""
    if stream is None:  # the shell closed it
        return io.StringIO()
    if not isinstance(stream, io.TextIOWrapper):
        return stream
    if stream.isatty():
        stream.reconfigure(errors="backslashreplace")
        return stream
    pipe = io.BufferedWriter(_Pipe(stream.fileno(), "w", closefd=False))
    is_prompt = bool(stream.line_buffering or stream.write_through)
    return io.TextIOWrapper(pipe, stream.encoding, "backslashreplace", line_buffering=is_prompt)


def styled(text: str, style: str, stream: TextIO | None) -> str:
    coloured = text and stream and stream.isatty() and not os.environ.get("NO_COLOR")
    return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if coloured and os.environ.get("TERM") != "dumb" else text


def warn(message: str, label: str = "") -> None:
    text = "\n".join(map(printable, message.split("\n")))
    print(f"{styled(label + ':', 'red', sys.stderr)} {text}" if label else text, file=sys.stderr)


def report_failure(error: BaseException) -> int:
    """Say what went wrong and what is left of the output. Returns the exit status."""
    left = getattr(error, "__notes__", [])
    if isinstance(error, Tf2TorchError):
        warn("\n".join([str(error), *left]), "Error")
    else:
        cause, label = ("Ran out of memory.", "Error") if isinstance(error, MemoryError) else ("Interrupted.", "")
        warn(" ".join([cause, *(left or ["No partial output was kept."])]), label)
    return exit_status(error)


def exit_status(error: BaseException) -> int:
    return _INTERRUPTED if isinstance(error, KeyboardInterrupt) else getattr(error, "exit_status", 2)


@contextmanager
def progress_bar(label: str, shown: bool = True) -> Iterator[Callable[[int, int], None] | None]:
    """A callback that takes the bytes done and the total; None unless stderr is a terminal."""
    if not (shown and sys.stderr.isatty()):
        yield None
        return
    from rich import console, progress

    columns = progress.BarColumn(), progress.DownloadColumn(binary_units=True), progress.TimeRemainingColumn()
    bar: Any = progress.Progress(label, *columns, console=console.Console(stderr=True), transient=True)
    with ExitStack() as stack:

        def update(done: int, total: int) -> None:
            if not bar.task_ids:
                stack.enter_context(bar).add_task(label)
            bar.update(bar.task_ids[0], completed=done, total=total)

        yield update
