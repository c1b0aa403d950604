"""Find a mapping, among files and the shipped ones, and load it with what it includes."""

import os
from pathlib import Path
from typing import Any

import yaml

from tf2torch.common.errors import MappingError
from tf2torch.common.specs import Malformed, Value
from tf2torch.common.text import did_you_mean, nearest
from tf2torch.mapping import yaml_tree
from tf2torch.mapping.document import Document
from tf2torch.mapping.grammar import Reader
from tf2torch.mapping.problems import SHOWN_OF_A_KIND, malformed, mapping_error

MAX_FILE_SIZE = 64 << 20
MAX_INCLUDE_DEPTH = 16


def shipped_mappings() -> dict[str, Path]:
    package = Path(__file__).parent.parent
    in_wheel, in_checkout = package / "_shipped", package.parent / "mappings"
    folder = in_wheel if in_wheel.is_dir() else in_checkout
    return {path.name: path for path in sorted(folder.glob("*.yaml"), key=lambda path: path.stem)}


def load_mapping(mapping: str | os.PathLike[str] | Document) -> Document:
    if isinstance(mapping, Document):
        return mapping
    if not isinstance(mapping, str | os.PathLike):
        raise MappingError(f"A mapping is a file's path or a shipped mapping's name, not a {type(mapping).__name__}.")
    path, name = _find(os.fspath(mapping), Path())
    document = _load(path, name, (), set())
    for rule in document.all_rules():
        if rule.block and rule.block not in document.blocks:
            is_shown = document.blocks and len(document.problems) < SHOWN_OF_A_KIND
            hint = did_you_mean(rule.block, list(document.blocks)) if is_shown else "Define it."
            document.problems.append(malformed(rule.where, f"there is no block `{rule.block}`. {hint}"))
    return document


def parse_mapping(text: str, name: str) -> Document:
    """A mapping that is in no file and includes none. Whatever is wrong with it is in its `problems`."""
    reader = Reader(name)
    try:
        tree, duplicates = yaml_tree.parse(text)
        reader.note(Malformed(*duplicates))
        reader.read(tree)
    except Malformed as error:
        reader.note(error)
    return reader.document


def _find(given: str, folder: Path, including: Path | None = None) -> tuple[Path, str]:
    """The file, and its name for messages. A file may include the shipped mapping whose name it shares."""
    path, shipped = folder / os.path.expanduser(given), shipped_mappings()
    name = next((name for name in (given, f"{given}.yaml") if name in shipped), None)
    if path.exists() and not path.is_dir() and not (name and path.resolve() == including):
        return path, path.name if path in shipped.values() else str(path)
    if name:
        return shipped[name], name
    beside = [str(file) for file in path.parent.glob("*.y*ml")]
    close = nearest(given, [*beside, *shipped])
    hint = f"Nearest: {', '.join(close)}." if close else "`tf2torch mappings` lists the shipped ones."
    raise MappingError(f"The mapping {given} is neither a file nor a shipped mapping. {hint}")


def _load(path: Path, name: str, including: tuple[Path, ...], seen: set[Path]) -> Document:
    reader = Reader(name)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_SIZE + 1)
        if len(data) > MAX_FILE_SIZE:
            raise Malformed((1, f"this is over the limit of {MAX_FILE_SIZE >> 20} MiB for a mapping."))
        tree, duplicates = yaml_tree.parse(yaml_tree.decode(data))
        reader.note(Malformed(*duplicates))
        reader.read(tree)
    except OSError as error:
        raise MappingError(f"Cannot read the mapping {path}: {error.strerror}.") from None
    except Malformed as error:
        reader.note(error)
        raise mapping_error(reader.document.problems) from None

    included: list[Path] = []
    document = Document(name, [path.resolve()], {path.resolve(): (data, included)})
    including = (*including, path.resolve())
    for where, given in reader.includes:
        try:
            other, other_name = _find(given, path.parent, including[-1])
        except MappingError as error:
            raise mapping_error([malformed(where, str(error))]) from None
        if other.resolve() in including:
            raise mapping_error([malformed(where, f"including {given} leads in a circle. Remove one `include`.")])
        if len(including) > MAX_INCLUDE_DEPTH:
            fault = f"including {given} nests includes deeper than the limit of {MAX_INCLUDE_DEPTH}."
            raise mapping_error([malformed(where, f"{fault} List the files side by side in one `include`.")])
        included.append(other.resolve())
        if other.resolve() not in seen:
            seen.add(other.resolve())
            document.extend(_load(other, other_name, including, seen))
    document.extend(reader.document)
    return document


def snapshot(document: Document) -> dict[str, bytes]:
    """File names and contents, the main file first. Only a file that includes others is rewritten."""
    names = {
        path: f"included-{number}.yaml" if number else "mapping.yaml" for number, path in enumerate(document.files)
    }
    files = {}
    for path, name in names.items():
        content, included = document.contents[path]
        if included:
            pairs = _plain(yaml_tree.parse(yaml_tree.decode(content))[0])
            pairs |= {"version": int(float(pairs["version"])), "include": [names[other] for other in included]}
            content = yaml.safe_dump(pairs, sort_keys=False, allow_unicode=True, default_flow_style=None).encode()
        files[name] = content
    return files


def _plain(value: Value) -> Any:
    if isinstance(value.content, dict):
        return {key: _plain(item) for key, item in value.content.items()}
    return [_plain(item) for item in value.content] if isinstance(value.content, list) else value.content
