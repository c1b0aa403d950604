"""Turn an architecture into files: the source, its trace and its true mappings, each confirmed by `verify`."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import tf2torch
from tests.support import SHARED

_SOURCE_NOTE = "source.txt"  # written last, so it also marks a folder as complete


@dataclass(frozen=True)
class Architecture:
    source: str | Callable  # a path in ../shared, or a function of (folder, rng) that saves one
    port: Callable
    truth: str  # a mapping, without its version
    also_true: tuple[str, ...] = ()  # the same pairs, with values that are as right
    symmetric: tuple[str, ...] = ()  # two torch modules whose exchange changes no output: right either way, or open
    alike: tuple[str, ...] = ()  # modules told apart only by what their outputs mean: may stay open without hints
    hints: tuple[tuple[str, str], ...] = ()  # that settle `alike`
    recording: Callable = lambda rng: {}  # the keywords for `record`

    @property
    def is_available(self):
        return callable(self.source) or (SHARED / self.source).exists()


@dataclass(frozen=True)
class Case:
    architecture: Architecture
    folder: Path
    source: Path

    @property
    def trace(self):
        return self.folder / "trace"

    @property
    def true_mappings(self):
        return [self.folder / f"truth{n or ''}.yaml" for n in range(1 + len(self.architecture.also_true))]

    def model(self):
        """A new port, holding none of the source's weights."""
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return self.architecture.port().eval()


def cached_case(architecture, folder):
    if not (folder / _SOURCE_NOTE).exists():
        _build(architecture, folder)
    home = folder if callable(architecture.source) else SHARED
    return Case(architecture, folder, home / (folder / _SOURCE_NOTE).read_text(encoding="utf-8"))


def _build(architecture, folder):
    from tests.inference.architectures.keras_originals import forget_layer_numbers

    forget_layer_numbers()
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    rng, is_made = np.random.default_rng(0), callable(architecture.source)
    case = Case(architecture, folder, architecture.source(folder, rng) if is_made else SHARED / architecture.source)
    tf2torch.record(case.source, case.trace, **architecture.recording(rng))
    for path, text in zip(case.true_mappings, (architecture.truth, *architecture.also_true), strict=True):
        path.write_text(f"version: 1\n{text.strip()}\n", encoding="utf-8")
        report = tf2torch.verify(case.source, path, case.model(), trace=case.trace)
        is_proved = report and all(layer.status == "ok" for layer in report.layers)
        assert is_proved, f"The true mapping of {folder.name} does not verify:\n{report}"
    relative = case.source.relative_to(folder if is_made else SHARED)
    (folder / _SOURCE_NOTE).write_text(relative.as_posix(), encoding="utf-8")
