"""The files that transformers' `save_pretrained` writes beside a TensorFlow model's weights."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tf2torch.checkpoint import Checkpoint
from tf2torch.readers.manifests import read_json

TENSORFLOW_NAMES = ("tf_model.h5", "tf_model.h5.index.json")
COMPANION = re.compile(
    r"(.*tokenizer.*|.*vocab.*|.*processor_config|generation_config|special_tokens_map|added_tokens|normalizer"
    r"|chat_template|merges|dict|emoji|alphabet|prophetnet|bpe|word_shape|word_pronunciation)"
    r"\.(json|txt|jinja|codes|tokenizer)|.*\.(model|spm)"
)
# RAG keeps a tokenizer for each half, and a speech processor may have a language model.
_SUBFOLDER = re.compile(r".*_tokenizer|additional_chat_templates|language_model")


@dataclass(frozen=True)
class TransformersFolder:
    path: Path
    config: dict[str, Any]

    @property
    def config_file(self) -> Path:
        return self.path / "config.json"

    def companions(self) -> dict[str, Path]:
        """The tokenizer, processor and generation files, by their names within the folder."""
        files = [file for file in self.path.iterdir() if COMPANION.fullmatch(file.name)]
        for folder in self.path.iterdir():
            if folder.is_dir() and _SUBFOLDER.fullmatch(folder.name):
                files += folder.iterdir()
        kept = (file for file in sorted(files) if file.is_file() and not file.name.startswith("."))
        return {file.relative_to(self.path).as_posix(): file for file in kept}


def transformers_folder(checkpoint: Checkpoint) -> TransformersFolder | None:
    """The folder of these weights, if it holds a transformers config."""
    path = checkpoint.local if checkpoint.local.is_dir() else checkpoint.local.parent
    if not (path / "config.json").is_file():
        return None
    config = read_json(path / "config.json")
    return TransformersFolder(path, config) if isinstance(config.get("model_type"), str) else None
