"""Limits are refused by name, and matching stays in proportion. A size here would never finish otherwise."""

import json
import random
import struct
from pathlib import Path

import pytest

import tf2torch
from tests.support import migrated, write_mapping
from tf2torch.checkpoint import Checkpoint, Node, Tensor, view
from tf2torch.common.dtypes import DTYPES
from tf2torch.mapping import resolver as resolving
from tf2torch.mapping.patterns import Pattern
from tf2torch.mapping.resolver import Resolver, Scope
from tf2torch.mapping.wildcards import Matcher, Wild


def source_of(folder, names):
    entries = {
        name: {"dtype": "F32", "shape": [2], "data_offsets": [8 * at, 8 * at + 8]} for at, name in enumerate(names)
    }
    header = json.dumps(entries).encode()
    (folder / "s.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(8 * len(names)))
    return folder / "s.safetensors"


def listing(paths, graph=None):
    return Checkpoint("listing", "", [Tensor(path, (), DTYPES["float32"], None) for path in paths], graph=graph)


def blocks(levels, uses):
    lines = [f"  b{n}: {[{'to': f'k{use}', 'block': f'b{n + 1}'} for use in range(uses)]}\n" for n in range(levels)]
    return f"rules: [{{block: b0}}]\nblocks:\n{''.join(lines)}  b{levels}: [{{from: w, to: w}}]"


def ops(text):
    return f"rules: [{{from: w, to: w, ops: [{text}]}}]"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("rules: " + "[" * 200_000 + "]" * 200_000, "limit of 64 levels"),
        (blocks(40, uses=2), "again more than the limit of 100,000 times"),
        (blocks(101, uses=1), "deeper than the limit of 100"),
        (ops("{add: 1}," * 1000), "limit of 250 ops"),
        (ops("{split: {axis: 0, parts: 2}}, {concat: 0}, {add: 1}," * 60), "limit of 100,000 pieces"),
    ],
    ids=["nesting", "doubling", "blocks", "ops", "pieces"],
)
def test_a_mapping_over_a_limit(tmp_path, text, expected):
    with pytest.raises(tf2torch.MappingError, match=expected) as error:
        migrated(source_of(tmp_path, ["w"]), text)
    assert error.value.exit_status == 2


def test_a_mapping_at_its_limits(tmp_path):
    source = source_of(tmp_path, ["w"])
    assert migrated(source, ops("{add: 1}," * 250))["w"].tolist() == [250, 250]
    assert list(migrated(source, blocks(99, uses=1))) == ["k0." * 99 + "w"]


def test_includes_name_their_limit(tmp_path):
    for number in range(16):
        write_mapping(tmp_path, f"include: i{number + 1}.yaml", f"i{number}.yaml")
    write_mapping(tmp_path, "rules: [{from: w, to: w}]", "i16.yaml")
    assert list(migrated(source_of(tmp_path, ["w"]), "include: i1.yaml")) == ["w"]
    with pytest.raises(tf2torch.MappingError, match="deeper than the limit of 16"):
        migrated(tmp_path / "s.safetensors", "include: i0.yaml")


def test_a_mapping_in_a_folder_that_starts_with_a_tilde(cli, tmp_path):
    Path("~x").mkdir()
    mapping = write_mapping("~x", "rules: [{from: w, to: w}]")
    assert cli("migrate", source_of(tmp_path, ["w"]), "--mapping", mapping, "--dry-run").status == 0


def test_tensors_are_counted_before_their_header_is_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(view, "MAX_TENSORS", 3)
    source = source_of(tmp_path, "abcd")
    source.write_bytes(source.read_bytes().replace(b"F32", b'F"2'))
    with pytest.raises(tf2torch.SourceError, match="limit of 3 tensors"):
        tf2torch.read(source)


def test_nodes_are_counted_before_a_text_graph_is_parsed(tmp_path):
    (tmp_path / "g.pbtxt").write_text('node { name: "a" op: "NoOp" }\n' + "node {" * 2_000_000)
    with pytest.raises(tf2torch.SourceError, match="limit of 2,000,000 nodes"):
        tf2torch.read(tmp_path / "g.pbtxt")


def test_wildcards_do_not_backtrack():
    resolver = Resolver(listing(["a" * 2000, "/".join("a" * 60)]), {})
    assert not resolver.tensors(Pattern("*a" * 30 + "*b"))
    assert [tensor.path for tensor in resolver.tensors(Pattern("**/a/" * 30 + "**"))] == ["/".join("a" * 60)]


def test_routes_around_a_cycle_do_not_multiply():
    root = Node()
    root.children = {"left": root, "right": root}
    assert [t.path for t in Resolver(listing(["w"], root), {}).tensors(Pattern("*/" * 60 + "w"))] == ["w"]


@pytest.mark.parametrize("pattern", ["**/l{}x/w", "**l{}x/w", "*/*l{}x/*", "**/l{}x/**", "**l{}x**"])
def test_many_patterns_do_not_each_read_every_name(monkeypatch, pattern):
    size, reads = 1000, []
    resolver, split = Resolver(listing(f"model/l{n}x/w" for n in range(size)), {}), Matcher.split
    monkeypatch.setattr(Matcher, "split", lambda self, text: reads.append(text) or split(self, text))
    for n in range(size):
        assert [tensor.path for tensor in resolver.tensors(Pattern(pattern.format(n)))] == [f"model/l{n}x/w"]
    assert len(reads) < 50 * size


def test_both_ways_of_splitting_a_name_agree():
    random.seed(0)
    kinds, fitting = ["", "*", "**", "int", "suffix", "a|ab|1"], 0
    for _ in range(5000):
        pieces = random.choices([*(Wild("", kind) for kind in kinds), "a", "_", "/"], k=random.randint(1, 4))
        matcher, text = Matcher(pieces, {}, "/"), "".join(random.choices("aab_11/", k=random.randint(0, 7)))
        expected = matcher.split(text)
        assert matcher.split_without_backtracking(text) == (None if expected is None else list(expected))
        fitting += bool(expected)
    assert fitting > 500


def test_the_index_changes_no_match(monkeypatch):
    random.seed(0)
    names, fitting = ["abc", "abcd", "bcd", "x", "layer-1"], 0
    segments = [*names, "*", "**", "{p}", "{q:**}", "*bcd", "ab*", "**bcd", "abc**"]
    for _ in range(40):
        checkpoint = listing(sorted({"/".join(random.choices(names, k=random.randint(1, 4))) for _ in range(12)}))
        nodes = [node for _, node in next(checkpoint.namespaces()).descendants()]
        for _ in range(3):
            random.choice(nodes).children.setdefault(random.choice(names), random.choice(nodes))
        patterns = [Pattern("/".join(random.choices(segments, k=random.randint(1, 4)))) for _ in range(30)]
        results = []
        for readings in (10**9, -1):
            monkeypatch.setattr(resolving, "_READINGS_BEFORE_INDEX", readings)
            resolver = Resolver(checkpoint, {})
            results.append([list(resolver.matches(pattern, Scope())) for pattern in patterns])
        assert results[0] == results[1]
        fitting += sum(map(bool, results[0]))
    assert fitting > 200
