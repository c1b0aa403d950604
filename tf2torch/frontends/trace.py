"""A recorded run: the op graph, every value on its data path, and the probes that followed.

On disk it is an uncompressed zip of `trace.json` and one `.npy` for each value. It holds no pickle.
Version 1 held only the data path, with no graph behind it. Version 3 is 2 with inputs that are strings, or with tables.
"""

from __future__ import annotations

import json
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import asdict, dataclass, field
from itertools import chain, count, repeat
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from fastcrc.crc32 import iscsi as crc32c
from fastcrc.crc32 import iso_hdlc as crc32

from tf2torch.checkpoint import Tensor
from tf2torch.common import boxes
from tf2torch.common.dtypes import DTYPES, Array, DType
from tf2torch.common.errors import SourceError
from tf2torch.graph import Graph, serialization
from tf2torch.graph.dataflow import Dataflow, DataOp
from tf2torch.graph.op_table import TABLE_KEYS
from tf2torch.readers.guards import explain_impostor
from tf2torch.readers.manifests import MAX_JSON_SIZE, parse_json
from tf2torch.readers.storage import RawStorage, UnreadableStorage, computed
from tf2torch.readers.zips import ZIP_FAULTS, data_offset, open_zip

VERSION = 3
_INDEX = "trace.json"
_PIECE = 1 << 22
_INLINE = 256  # numbers; a larger constant gets a file of its own


@dataclass
class Weight:
    fingerprint: str
    name: str = ""
    settings: dict[str, Any] = field(default_factory=dict)  # of its Keras layer: momentum, epsilon


@dataclass(frozen=True, eq=False)
class Call:
    """One call of the model. Values go by the model's own names, and are read when asked for."""

    inputs: Mapping[str, Array]
    outputs: Mapping[str, Array]
    floors: Mapping[str, float] = field(default_factory=dict)  # how far quantisation moved each output, in relative L2


@dataclass(frozen=True, eq=False)
class Probe:
    """One input, or consecutive calls of a model that keeps state. Each probe starts from a fresh model."""

    description: str  # such as "a padded batch"
    calls: list[Call]
    only_warns: bool = False  # a sound port may differ here


@dataclass
class Choice:
    """An op whose result depends on which side of a limit its data falls."""

    op: str
    description: str  # such as "the limit 6"
    taken: list[str]  # the sides that some probe took, such as "below 6"
    missed: list[str]

    @property
    def is_covered(self) -> bool:
        return not self.missed


def fingerprint(tensor: Tensor) -> str:
    """Tells whether a trace was recorded with this tensor's values."""
    crc = 0
    for box in boxes.grid(boxes.whole(tensor.shape), boxes.leading_tile(tensor.shape, _PIECE)):
        crc = crc32c(tensor.read(box).reshape(-1).view("u1").data, crc)
    return f"{tensor.dtype}[{','.join(map(str, tensor.shape))}]{crc:08x}"


class TraceWriter:
    """Values go to the file as they come. Not safe for several threads at once."""

    def __init__(self, path: Path) -> None:
        self._archive = zipfile.ZipFile(path, "w")
        self._values: dict[str, dict[str, Any]] = {}
        self._probes: list[dict[str, Any]] = []
        self._files = count()
        self._has_text = False
        self.numbers = 0  # how many it holds

    def __enter__(self) -> TraceWriter:
        return self

    def __exit__(self, *_: object) -> None:
        self._archive.close()

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def add(self, name: str, values: Array) -> None:
        self._values[name] = self._store(values)

    @property
    def names(self) -> list[str]:
        return list(self._values)

    def add_probe(
        self,
        description: str,
        calls: Sequence[Mapping[str, Array]],
        only_warns: bool = False,
        floors: Sequence[Mapping[str, float]] = (),
    ) -> None:
        """Each call gives values by tensor: the inputs and outputs, and perhaps all between.

        The first probe starts with the run that was given to `add`, so it lists only the calls after that.
        `floors` is for every call, that run included.
        """
        stored = [{name: self._store(values) for name, values in call.items()} for call in calls]
        self._probes.append({"description": description, "only_warns": only_warns, "calls": stored, "floors": floors})

    def _store(self, values: Array) -> dict[str, Any]:
        """Strings become the bytes of a JSON list. `computed_in` keeps the precision of types that .npy lacks."""
        if values.dtype == object:
            text = json.dumps([item.decode("latin-1") for item in values.flat])
            stored = self._store(np.frombuffer(text.encode(), "uint8"))
            self._has_text = True
            return stored | {"shape": values.shape, "bytes": len(text), "computed_in": "string"}
        computed_in = values.dtype.name
        values = np.asarray(values, np.float32 if values.dtype.kind == "V" else values.dtype.newbyteorder("<"), "C")
        self.numbers += values.size
        member = f"values/{next(self._files)}.npy"
        with self._archive.open(member, "w", force_zip64=True) as file:
            np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(values))
            file.write(values.reshape(-1).view("u1").data)
        return {"file": member, "shape": values.shape, "dtype": values.dtype.name, "computed_in": computed_in}

    def finish(self, source: str, graph: Graph, weights: dict[str, Weight], coverage: Sequence[Choice] = ()) -> None:
        described: dict[str, Any] = {"graph": serialization.to_json(graph, self._constant), "notes": graph.notes}
        described |= {"weights": {path: asdict(weight) for path, weight in weights.items()}, "values": self._values}
        described |= {"probes": self._probes, "coverage": list(map(asdict, coverage))}
        version = VERSION if self._has_text or any(TABLE_KEYS in node.attrs for node in graph.nodes.values()) else 2
        self._archive.writestr(_INDEX, json.dumps({"version": version, "source": source, **described}))

    def _constant(self, tensor: Tensor) -> list[Any] | str:
        """Its values, or the name under which they are stored."""
        values = tensor.read()
        if tensor.dtype.kind == "string" and tensor.size <= _INLINE:
            return [text.decode("latin-1") for text in values.flat]
        if tensor.size <= _INLINE and values.dtype.kind in "fiub":
            return list(values.reshape(-1).tolist())
        self.add(name := f"constant {len(self._values)}", values)
        return name


class Trace:
    """`graph` is the op graph, and `ops` its data path, each op after its inputs.

    `read` gives the values of the first call of the first probe. `coverage` lists the graph's choices.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_again: Callable[[Mapping[str, Array]], Trace] | None = None  # set while the source can be run
        self._checked: set[str] = set()
        if not path.is_file():
            raise SourceError(f"The trace {path} does not exist. Make one with `tf2torch record`.")
        try:
            with open_zip(path) as archive:
                self._members = {member.filename: member for member in archive.infolist()}
                if self._members[_INDEX].file_size > MAX_JSON_SIZE:
                    raise ValueError
                document = parse_json(archive.read(_INDEX), path)
            if document["version"] not in (1, 2, VERSION):
                raise _NewerVersion(f"{path} is a trace of version {document['version']}. Upgrade tf2torch to read it.")
            self._hold(document["values"])
            self.source = str(document["source"])
            self.weights = {
                path: Weight(str(weight["fingerprint"]), str(weight["name"]), dict(weight["settings"]))
                for path, weight in document["weights"].items()
            }
            if document["version"] == 1:
                self.graph, self.ops = _version_1(document)
            else:
                self.graph = serialization.from_json(document["graph"], self._constant)
                self.ops = Dataflow(self.graph).ops
            self.graph.notes = list(map(str, document["notes"]))
            if not self.weights.keys() >= {path for op in self.ops for path in op.weights}:
                raise ValueError
            self._runs: dict[Call, Trace] = {}
            self.probes = self._read_probes(document.get("probes") or [{"description": "the input", "calls": []}])
            self.coverage = [
                Choice(str(c["op"]), str(c["description"]), list(map(str, c["taken"])), list(map(str, c["missed"])))
                for c in document.get("coverage", ())
            ]
        except _NewerVersion:
            raise
        except (SourceError, *ZIP_FAULTS, LookupError, TypeError, AttributeError, OverflowError):
            raise SourceError(explain_impostor(path) or self._damaged()) from None

    def _hold(self, values: dict[str, Any]) -> None:
        self._values = values
        self.shapes: dict[str, boxes.Shape] = {name: tuple(map(int, v["shape"])) for name, v in values.items()}
        self.dtypes = {name: DTYPES[value["computed_in"]] for name, value in values.items()}

    def _read_probes(self, stored: list[Any]) -> list[Probe]:
        probes: list[Probe] = []
        for probe in stored:
            runs = probe["calls"] if probes else [self._values, *probe["calls"]]
            calls = list(map(self._call, runs, chain(probe.get("floors", ()), repeat({}))))
            if not calls:
                raise ValueError
            probes.append(Probe(str(probe["description"]), calls, bool(probe.get("only_warns"))))
        return probes

    def _call(self, values: dict[str, Any], floors: dict[str, Any]) -> Call:
        run = copy(self)
        run._hold(values)
        if not run.shapes.keys() >= {*self.graph.inputs.values(), *self.graph.outputs.values()}:
            raise ValueError
        floors = {name: float(floor) for name, floor in floors.items()}
        call = Call(_Values(run, self.graph.inputs), _Values(run, self.graph.outputs), floors)
        self._runs[call] = run
        return call

    def in_full(self, probe: Probe, call: int = 0) -> Trace | None:
        """A trace whose `read` gives every value of this call, and whose only probe is this one.

        Those of a small model are stored. A large one is run again, so there is none where only its trace is at hand.
        """
        run = self._runs[probe.calls[call]]
        if run.shapes.keys() >= self.shapes.keys() & {tensor for op in self.ops for tensor in op.outputs}:
            run.probes, run.coverage = [probe], self.coverage
            return run
        if self.record_again is None or call:
            return None
        return self.record_again(probe.calls[0].inputs)

    def read(self, name: str) -> Array:
        """A value, checksummed the first time."""
        if name not in self.dtypes or self.dtypes[name].kind != "string":
            return self._read_numbers(name, self.shapes.get(name, ()))
        try:
            texts = json.loads(self._read_numbers(name, (int(self._values[name]["bytes"]),)).tobytes())
            return np.array([text.encode("latin-1") for text in texts], object).reshape(self.shapes[name])
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
            raise SourceError(self._damaged()) from None

    def _read_numbers(self, name: str, shape: boxes.Shape) -> Array:
        try:
            member, dtype = self._members[self._values[name]["file"]], DTYPES[self._values[name]["dtype"]]
        except (LookupError, TypeError):
            raise SourceError(self._damaged()) from None
        size = member.compress_size
        if not dtype.itemsize or min(shape, default=0) < 0 or prod(shape) * dtype.itemsize > size:
            raise SourceError(self._damaged())
        checksum = None if member.filename in self._checked else (crc32, member.CRC)
        stored = RawStorage(self.path, data_offset(self.path, member), (size,), DTYPES["uint8"], checksum)
        data = Tensor(name, (size,), DTYPES["uint8"], stored).read()
        self._checked.add(member.filename)
        return data[size - prod(shape) * dtype.itemsize :].view(dtype.numpy).reshape(shape)

    def _constant(self, path: str, shape: boxes.Shape, dtype: DType, stored: Any) -> Tensor:
        def values() -> Array:
            if isinstance(stored, str):
                return self.read(stored)
            items = [text.encode("latin-1") for text in stored] if dtype.kind == "string" else stored
            return np.array(items, dtype.numpy).reshape(shape)

        if stored is None:
            return Tensor(path, shape, dtype, UnreadableStorage("a trace names its weights, and does not hold them."))
        return computed(path, shape, dtype, values)

    def _damaged(self) -> str:
        return f"{self.path} is not a trace, or it is cut off or corrupt. Make one with `tf2torch record`."


class _Values(Mapping[str, Array]):
    def __init__(self, run: Trace, tensors: Mapping[str, str]) -> None:
        self._run, self._tensors = run, tensors

    def __getitem__(self, name: str) -> Array:
        return self._run.read(self._tensors[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


class _NewerVersion(SourceError):
    """The file is sound, but newer than this program."""


def _version_1(document: dict[str, Any]) -> tuple[Graph, list[DataOp]]:
    def texts(values: Any) -> list[str]:
        return [str(value) for value in values]

    ops = [
        DataOp(
            str(op["name"]),
            str(op["kind"]),
            texts(op["inputs"]),
            texts(op["outputs"]),
            texts(op["weights"]),
            dict(op["settings"]),
            [[float(number) for number in constant] for constant in op["constants"]],
        )
        for op in document["ops"]
    ]
    inputs, outputs = ({name: str(value) for name, value in document[side].items()} for side in ("inputs", "outputs"))
    return Graph(inputs=inputs, outputs=outputs), ops
