"""The half of check_architectures.py that runs under transformers 4: save a tiny random model of each TF class."""

import argparse
import inspect
import json
import re
import shutil
import sys
import zlib
from pathlib import Path

import numpy as np
import tensorflow as tf
import tf_keras
import transformers

from tools.architectures.tiny_configs import VARIANTS, tiny_config

BATCH, LENGTH = 2, 8


def model_names():
    names = [name[2:] for name in dir(transformers) if name.startswith("TF") and not name.startswith("TFAuto")]
    kinds = {name: getattr(transformers, f"TF{name}") for name in names if "pretrained" not in name.lower()}
    # transformers 5 has dropped what was deprecated.
    return [name for name, kind in kinds.items() if _is_model(kind) and ".deprecated." not in kind.__module__]


def _is_model(kind):
    return (
        inspect.isclass(kind) and issubclass(kind, transformers.TFPreTrainedModel) and "DecodeHead" not in kind.__name__
    )


def changed_settings():
    """Cases that each change one switch, epsilon or activation, in one class of each architecture."""
    classes = {}
    for name in sorted(model_names(), key=lambda name: (not re.search("LM|Generation|MT", name), len(name))):
        classes.setdefault(getattr(transformers, f"TF{name}").config_class, name)
    common = set(transformers.PretrainedConfig().to_dict()) - {"tie_word_embeddings"}
    for kind, name in classes.items():
        for setting, value in (tiny_config(kind).to_dict() if kind else {}).items():
            if setting in common or setting == "use_cache":
                continue
            if isinstance(value, bool):
                yield f"{name}+{setting}={json.dumps(not value)}"
            elif isinstance(value, float) and "eps" in setting:
                yield f"{name}+{setting}=0.01"
            elif isinstance(value, str) and re.search("gelu|relu|silu|swish|tanh", value):
                yield f'{name}+{setting}="{"gelu" if value == "relu" else "relu"}"'


def make_inputs(model, random):
    config, name = model.config, type(model).__name__
    takes = inspect.signature(model.call).parameters
    lead = (BATCH, 3) if "MultipleChoice" in name else (BATCH,)
    ids = random.integers(4, 99, (*lead, LENGTH))
    mask = np.ones_like(ids)
    ids[..., -1] = 2
    ids[0, ..., -3:], mask[0, ..., -2:] = [2, 1, 1], 0  # padding, after the end of the text
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    side = getattr(vision, "input_size", None) or getattr(vision, "image_size", 32)
    corners = np.sort(random.integers(0, 500, (BATCH, LENGTH, 2, 2)), axis=2)
    frames = (BATCH, 12, 20) if config.model_type == "whisper" else (BATCH, 20, 12)
    inputs = {
        "input_ids": ids,
        "attention_mask": mask,
        "token_type_ids": random.integers(0, min(getattr(config, "type_vocab_size", 0), 2) or 1, ids.shape),
        "decoder_input_ids": random.integers(4, 99, (BATCH, 5)),
        "pixel_values": random.normal(size=(BATCH, 3, side, side)),
        "input_values": random.normal(size=(BATCH, 200)),
        "input_features": random.normal(size=frames),
        "bbox": corners.reshape(BATCH, LENGTH, 4),
        "visual_feats": random.normal(size=(BATCH, 3, 12)),
        "visual_pos": random.random((BATCH, 3, 4)),
        "noise": random.random((BATCH, 16)),
        "input_points": random.uniform(0, 32, (BATCH, 1, 2, 2)),
        "context_input_ids": ids,
        "context_attention_mask": mask,
        "doc_scores": random.normal(size=(BATCH, 1)),
    }
    inputs = {key: value for key, value in inputs.items() if key in takes}
    if "input_ids" not in inputs:
        inputs.pop("attention_mask", None)
    if config.model_type == "tapas":
        inputs["token_type_ids"] = random.integers(0, 2, (BATCH, LENGTH, 7))
    elif not getattr(config, "type_vocab_size", 0):
        inputs.pop("token_type_ids", None)
    if config.model_type == "idefics":
        inputs["pixel_values"] = inputs["pixel_values"][:, None]
        inputs["image_attention_mask"] = np.ones((BATCH, LENGTH, 1), int)
    if name == "TFBartForSequenceClassification":
        del inputs["decoder_input_ids"]
        ids[0], mask[0] = ids[1][::-1], 1  # it cannot take padding
        ids[0, [0, -1]] = 5, 2
    if name in ("TFLongformerForQuestionAnswering", "TFLongformerForMultipleChoice"):
        ids[..., 2:4] = 2  # it finds the question by its separators
    return {key: value.astype("int32" if value.dtype.kind == "i" else "float32") for key, value in inputs.items()}


def randomise(model, random):
    """Change all that training can change, by enough that no weight is too small to matter."""
    for weight in model.weights:
        shape = tuple(weight.shape)
        if "moving_variance" in weight.name:
            weight.assign(random.uniform(0.5, 1.5, shape))
        elif (weight.trainable or "moving_mean" in weight.name) and weight.dtype.is_floating:
            deviation = min(0.2, np.prod(shape[:-1]) ** -0.5) if "kernel" in weight.name else 0.2
            weight.assign_add(random.normal(0, deviation, shape).astype("float32"))


def save(case, folder):
    tf_keras.backend.clear_session()
    random = np.random.default_rng(zlib.crc32(case.encode()))
    tf_keras.utils.set_random_seed(0)
    kind = getattr(transformers, "TF" + case.partition("+")[0])
    setting, _, value = case.partition("+")[2].partition("=")
    config = tiny_config(kind.config_class, {setting: json.loads(value)} if value else VARIANTS.get(case))
    if "SequenceClassification" in case and config.pad_token_id is None:
        config.pad_token_id = 1  # without it, torch takes no batch
    model = kind(config)
    inputs = make_inputs(model, random)
    tensors = {name: tf.constant(value) for name, value in inputs.items()}
    try:
        model.build_in_name_scope()  # as `from_pretrained` does, so that unused layers have weights too
    except (NotImplementedError, ValueError):
        model = kind(model.config)
        model(**tensors)
    randomise(model, random)
    outputs = model(**tensors, training=False)
    model.save_pretrained(folder)
    # These containers lose or refuse scalars, and variables that share a name.
    if not value and len({weight.name for weight in model.weights if weight.shape.rank}) == len(model.weights):
        model.save_pretrained(folder / "sharded", max_shard_size=sum(w.numpy().nbytes for w in model.weights) // 2)
        model.save_pretrained(folder / "safetensors", safe_serialization=True)
    np.savez(folder / "inputs.npz", **inputs)
    np.savez(folder / "outputs.npz", **{name: value for name, value in outputs.items() if tf.is_tensor(value)})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    for case in arguments.cases or [*model_names(), *VARIANTS, *changed_settings()]:
        folder = arguments.folder / case
        if (folder / "outputs.npz").exists() or ((folder / "failure.txt").exists() and not arguments.cases):
            continue
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        try:
            save(case, folder)
        except Exception as error:
            reason = " ".join(f"{type(error).__name__}: {error}".split())[:400]
            (folder / "failure.txt").write_text(reason)
            print(f"transformers 4 cannot make {case}: {reason}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main()
