"""What a PEFT folder says of its adapter, apart from the tensors."""

from contextlib import suppress
from pathlib import Path

from tf2torch.common.errors import SourceError
from tf2torch.common.text import printable
from tf2torch.readers.manifests import read_json

_SHOWN = ("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora")


def adapter_notes(weights: Path) -> list[str]:
    """Equal factors give different models under different alphas, so whoever compares them must see these."""
    file = weights.with_name("adapter_config.json") if weights.stem == "adapter_model" else None
    if file and file.is_file():
        with suppress(SourceError):
            config = read_json(file)
            settings = ", ".join(f"{name}={config[name]}" for name in _SHOWN if config.get(name))
            return [printable(f"{file.parent} is a PEFT adapter with {settings[:400]}.")]
    return []
