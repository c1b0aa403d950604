"""From a flat translation to files that a person would merge.

The steps are put in order, repeats are folded into classes, everything gets a name, and ruff lays out the text.
"""

from __future__ import annotations

from dataclasses import dataclass

from tf2torch.codegen.rendering.folding import fold
from tf2torch.codegen.rendering.member_names import name_members
from tf2torch.codegen.rendering.model_file import ModelFile
from tf2torch.codegen.rendering.predict_file import predict_file
from tf2torch.codegen.rendering.scheduling import schedule
from tf2torch.codegen.rendering.sequences import gather_sequences
from tf2torch.codegen.rendering.vendoring import LAYERS_FILE, layers_file
from tf2torch.codegen.translation import Rule, Translation


@dataclass
class Rendering:
    files: dict[str, str]
    rules: list[Rule]  # with whole torch keys
    arguments: dict[str, str]  # the names that `forward` has for TensorFlow's inputs


def render(translation: Translation, class_name: str, source_name: str) -> Rendering:
    tree = schedule(translation)
    fold(tree)
    gather_sequences(tree)
    naming = name_members(tree, taken={class_name, *(definition.name for definition in translation.classes)})
    model = ModelFile(translation, tree, naming, class_name, source_name)
    files = {"model.py": model.text(), "predict.py": predict_file(translation, model.arguments)}
    if model.vendored:
        files[LAYERS_FILE] = layers_file(model.vendored)
    rules = [
        {**rule, "to": f"{key}.{rule['to']}" if rule["to"] else key}
        for member, key in naming.keys.items()
        for rule in member.rules
    ]
    return Rendering(files, rules, model.arguments)
