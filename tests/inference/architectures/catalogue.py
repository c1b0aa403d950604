"""Every architecture that is scored."""

from functools import partial
from importlib import import_module

import numpy as np
import torch

from tests.inference.architectures import conv_ports, sequence_ports
from tests.inference.architectures.case import Architecture
from tests.shipped.applications import Application, save
from tests.verification import trained_ports
from tf2torch.models.centernet import CenterNet


def _original(module, name, **options):
    """Imported on use, since a cached case needs no TensorFlow."""
    return lambda folder, rng: getattr(import_module(f"{__package__}.{module}"), name)(folder, rng, **options)


_keras, _tf1 = partial(_original, "keras_originals"), partial(_original, "tf1_originals")


def _made_up(name, port, **options):
    return Architecture(_keras(name), port, port.TRUTH, **options)


def _centernet(source, port, size_heads, **options):
    return Architecture(
        source,
        port,
        "include: centernet",
        # No graph shows that the torch decoder reads (x, y), so the heads are right with or without the flip.
        also_true=("include: centernet\nblocks: {coordinates: [{from: ., to: ., layer: conv}]}",),
        alike=("wh", "reg"),
        hints=tuple((head, f"wh.{stack}") for stack, head in enumerate(size_heads)),
        **options,
    )


def _gpt(fused_in_torch):
    port = sequence_ports.Gpt
    return Architecture(
        _keras("gpt", fused=not fused_in_torch),
        partial(port, fused_in_torch),
        port.JOINING if fused_in_torch else port.SPLITTING,
        recording=lambda rng: {"inputs": _tokens(rng, 6)},
    )


def _application(name, keras, container):
    application = Application(name)

    def source(folder, rng):
        return save(application.keras_model(import_module(keras), rng), folder, container)

    def port():
        from transformers import AutoModelForImageClassification

        model = AutoModelForImageClassification.from_config(application.config())
        for module in model.modules():
            if name == "ResNet50" and isinstance(module, torch.nn.BatchNorm2d):
                module.eps = 1.001e-5
        return model

    truth = f"include: {application.mapping}"
    return Architecture(source, port, truth, recording=lambda rng: {"inputs": application.images(rng, 2)})


def _bert(layers, width, vocabulary, positions, kinds):
    from transformers import BertConfig, BertModel

    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 2 * width}
    sizes |= {"vocab_size": vocabulary, "max_position_embeddings": positions, "type_vocab_size": kinds}
    return BertModel(BertConfig(**sizes, num_attention_heads=2, hidden_act="gelu_new"))


def _tokens(rng, length):
    return rng.integers(0, 30, (2, length), "int32")


def _bert_recording(rng):
    places = np.arange(6)
    inputs = {"input_ids": _tokens(rng, 6), "input_mask": places < [[6], [4]], "segment_ids": places >= [[3], [2]]}
    inputs = {name: values.astype("int32") for name, values in inputs.items()}
    return {"inputs": inputs, "outputs": ["sequence_output", "pooled_output"]}


ARCHITECTURES = {
    "centernet": _centernet(
        "centernet/garden_saved_model.tar.gz",
        partial(CenterNet, width=8),
        ["head/layer_with_weights-4", "head/layer_with_weights-5"],
    ),
    "centernet_small": _centernet(
        _keras("centernet"),
        partial(CenterNet, width=3, num_classes=5),
        [f"model/_prediction_head_dict/box.Sscale/{stack}" for stack in range(2)],
        recording=lambda rng: {
            "tf_model": "tf2torch.api.demo.tf_centernet:TfCenterNet",
            "tf_model_args": [3, 5],
            "input_shape": (1, 128, 128, 3),
        },
    ),
    "resnet50": _application("ResNet50", "tf_keras", "h5"),
    "mobilenet_v2": _application("MobileNetV2", "keras", "keras"),
    "efficientnet_b0": _application("EfficientNetB0", "tf_keras", "h5"),
    "bert_hub": Architecture(
        "corpus/savedmodel_tf2/detext_bert_hub", partial(_bert, 1, 16, 100, 128, 16), "include: bert"
    ),
    "bert_12": Architecture(_tf1("bert"), partial(_bert, 12, 8, 30, 16, 2), "include: bert", recording=_bert_recording),
    "mini_xception": Architecture(
        "corpus/keras_h5/mini_xception", trained_ports.MiniXception, trained_ports.XCEPTION_RULES
    ),
    "dtln": Architecture("corpus/savedmodel_tf2/dtln", trained_ports.Dtln, "include: dtln"),
    "unet": _made_up("unet", conv_ports.UNet),
    "birnn": _made_up("birnn", sequence_ports.BiRnn, recording=lambda rng: {"inputs": _tokens(rng, 7)}),
    "transformer": _made_up("transformer", sequence_ports.Transformer),
    "cross_attention": _made_up("cross_attention", sequence_ports.CrossAttention),
    "gpt_join_qkv": _gpt(fused_in_torch=True),
    "gpt_split_qkv": _gpt(fused_in_torch=False),
    "inception": _made_up("inception", conv_ports.Inception),
    "siamese": _made_up("siamese", conv_ports.Siamese),
    "biased_convs": _made_up("biased_convs", conv_ports.UnbiasedConvs),
    "twins": _made_up("twins", conv_ports.Twins, symmetric=("left", "right")),
}
SCALING = {
    f"residual_{4 * blocks + 1}": Architecture(
        _tf1("residual", blocks=blocks),
        partial(conv_ports.Residual, blocks),
        conv_ports.Residual.TRUTH,
        recording=lambda rng: {"outputs": ["features"]},
    )
    for blocks in (25, 250)
}
