"""The public models in ../shared/zoo, with what stock TensorFlow gave for each."""

import csv
import re
from typing import NamedTuple

import numpy as np
import pytest

from tests.support import SHARED

ZOO = SHARED / "zoo"
GRAPHS = ("savedmodel1", "savedmodel2", "frozen", "meta")
KERAS = ("h5", "json+h5", "keras")


class Model(NamedTuple):
    name: str
    format: str
    has_example: bool
    notes: str

    @property
    def path(self):
        return ZOO / "models" / self.name

    @property
    def output_tensors(self):
        """Of a graph that names none itself."""
        found = re.search(r"outputs: ([^;]*)", self.notes)
        return found[1].split(", ") if found else []

    def example(self):
        """The inputs by name, and the outputs in order. A signature's outputs are sorted by name."""
        given, expected = (dict(np.load(ZOO / "examples" / f"{self.name}.{side}.npz")) for side in ("in", "out"))
        return given, list(expected.values())


def models(*formats):
    rows = csv.DictReader((ZOO / "MANIFEST.tsv").read_text(encoding="utf-8").splitlines(), delimiter="\t")
    found = (Model(row["name"], row["format"], row["example"] == "yes", row["notes"] or "") for row in rows)
    return [model for model in found if not formats or model.format in formats]


def parameters(*formats):
    if not ZOO.is_dir():
        return [pytest.param(None, marks=pytest.mark.skip("../shared is absent"))]
    return [pytest.param(model, id=model.name) for model in models(*formats)]
