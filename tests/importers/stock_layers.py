"""A model with a branch for each of Keras' stock layers, under random settings."""

import random
from functools import partial


def stock_model(keras, seed):
    rng, layers, is_keras3 = random.Random(seed), keras.layers, keras.__name__ == "keras"
    inputs, outputs = {}, []

    def pick(*choices):
        return rng.choice(choices)

    def flag():
        return pick(True, False)

    def sizes(rank, low=1, high=3):
        return tuple(rng.randint(low, high) for _ in range(rank))

    def given(*shape, dtype="float32"):
        if (shape, dtype) not in inputs:
            inputs[shape, dtype] = keras.Input(shape, dtype=dtype)
        return inputs[shape, dtype]

    def add(kind, x, *arguments, call=None, **settings):
        if hasattr(layers, kind):
            result = getattr(layers, kind)(*arguments, **settings)(x, **(call or {}))
            outputs.extend(result if isinstance(result, list | tuple) else [result])

    for rank in (1, 2, 3):
        fixed = sizes(rank, 8, 11)
        image, free = given(*fixed, 8), given(*(pick(size, None) for size in fixed), 8)

        def window(rank=rank):
            spacing = {pick("strides", "dilation_rate"): sizes(1) * rank}
            return {"kernel_size": sizes(rank), "padding": pick("same", "valid"), "use_bias": flag(), **spacing}

        layout = {"data_format": pick("channels_first", "channels_last")}
        add(f"Conv{rank}D", free, 4, groups=pick(1, 2), activation=pick("relu", "swish", None), **window())
        add(f"Conv{rank}D", image, 3, **window(), **layout)
        add(f"Conv{rank}DTranspose", free, 3, **window())
        padded = {"output_padding": pick(0, 1), "padding": pick("same", "valid")}
        add(f"Conv{rank}DTranspose", image, 3, sizes(rank, 2, 4), strides=2, **padded)
        add(f"DepthwiseConv{rank}D", free, depth_multiplier=pick(1, 2), **window())
        add(f"SeparableConv{rank}D", free, 5, depth_multiplier=pick(1, 2), **window())
        add(f"LocallyConnected{rank}D", image, 2, sizes(rank), strides=4)
        loop = {"return_sequences": flag(), "return_state": flag(), "padding": pick("same", "valid")}
        add(f"ConvLSTM{rank}D", given(2, *fixed, 2), 3, sizes(rank), **loop)
        for kind in ("Max", "Average"):
            add(f"{kind}Pooling{rank}D", free, sizes(rank), pick(None, sizes(rank)), pick("same", "valid"))
            add(f"Global{kind}Pooling{rank}D", image, keepdims=flag(), **layout)
            add(f"Adaptive{kind}Pooling{rank}D", image, pick(2, 3))
        sides = pick(1, sizes(2)) if rank == 1 else pick(1, sizes(rank), tuple(sizes(2) for _ in range(rank)))
        add(f"ZeroPadding{rank}D", free, sides)
        add(f"Cropping{rank}D", image, sides, **(layout if rank > 1 else {}))
        add(f"UpSampling{rank}D", free, sizes(rank) if rank > 1 else 3)
        add(f"SpatialDropout{rank}D", free, 0.2)

    steps, other, vector, image = given(pick(5, None), 6), given(7, 6), given(6), given(8, 9, 3)
    ids, words = given(4, dtype="int32"), given(1, dtype="string")
    for kind in ("BatchNormalization", "LayerNormalization"):
        add(kind, other, axis=pick(1, -1), center=flag(), scale=flag())
    add("GroupNormalization", other, pick(1, 3), center=flag())
    plain = "RMSNormalization UnitNormalization Normalization ReLU LeakyReLU ELU Softmax ThresholdedReLU Masking"
    for kind in [*plain.split(), "Identity", "ActivityRegularization", "Flatten"]:
        add(kind, steps)
    for kind in ("Dropout", "AlphaDropout", "GaussianDropout", "GaussianNoise", "Rescaling"):
        add(kind, steps, 0.25)
    add("Activation", steps, pick("gelu", "softmax", "hard_sigmoid"))
    add("PReLU", image, shared_axes=pick(None, [1, 2]))
    add("Dense", steps, 3, use_bias=flag())
    add("TernaryDense", vector, 3)
    add("EinsumDense", steps, "abc,cde->abde", (None, 2, 3), bias_axes=pick(None, "de"))
    add("EinsumDense", other, "...x,xy->...y", 4)
    add("Embedding", ids, 9, 3)
    add("ReversibleEmbedding", ids, 9, 3, tie_weights=flag())
    add("Reshape", steps, (-1, 3))
    add("Permute", image, (3, 1, 2))
    add("RepeatVector", vector, 3)
    for kind in ("Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum"):
        add(kind, [other, pick(other, given(1, 6))])
    add("Concatenate", [steps, other], axis=1)
    add("Dot", [other, pick(other, vector)], axes=-1)
    add("Dot", [vector, vector], axes=1)

    def loop():
        return {"return_sequences": flag(), "return_state": flag(), "go_backwards": flag()}

    for kind in ("SimpleRNN", "GRU", "LSTM"):
        add(kind, steps, pick(3, 6), use_bias=flag(), **loop())
        add("RNN", steps, getattr(layers, f"{kind}Cell")(4), **loop())
    add("LSTM", steps, 6, call={"initial_state": [vector, vector]})
    add("RNN", steps, [layers.GRUCell(3), layers.LSTMCell(4)], **loop())
    add(
        "Bidirectional",
        steps,
        pick(layers.GRU, layers.LSTM)(3, **loop() | {"go_backwards": False}),
        pick("concat", "sum", None),
    )
    add("Bidirectional", steps, layers.GRU(3), backward_layer=layers.LSTM(2, go_backwards=True))
    add("TimeDistributed", image, pick(partial(layers.Conv1D, 2, 3), partial(layers.Dense, 2))())

    scores = {"return_attention_scores": flag()}
    add("Attention", [steps, other], use_scale=flag(), score_mode=pick("dot", "concat"), call=scores)
    add("AdditiveAttention", [steps, other, other], call=scores)
    add("MultiHeadAttention", steps, 2, 3, output_shape=pick(None, (5,)), call={"value": other, **scores})
    add("MultiHeadAttention", image, 2, 3, attention_axes=pick(None, (2,)), call={"value": image, **scores})
    add("GroupQueryAttention", steps, 3, 4, 2, use_bias=flag(), call={"value": other, **scores})

    for kind in ("Resizing", "CenterCrop", "RandomCrop"):
        add(kind, image, 4, 5)
    for kind in ("RandomRotation", "RandomZoom", "RandomContrast", "RandomBrightness"):
        add(kind, image, 0.1)
    for kind in ("RandomFlip", "AutoContrast", "Solarization", "RandomGrayscale", "RandomInvert"):
        add(kind, image)
    add("Pipeline", image, [layers.Rescaling(2.0), layers.CenterCrop(3, 3)])
    add("CategoryEncoding", ids, 5, pick("multi_hot", "count"))
    add("Discretization", vector, [0.0, 1.0])
    add("Hashing", words, 5)
    add("IntegerLookup", ids, vocabulary=[3, 4], output_mode=pick("int", "multi_hot"))
    add("StringLookup", words, vocabulary=["a", "b"])
    add("TextVectorization", words, vocabulary=["a", "b"], output_sequence_length=pick(None, 4))
    if is_keras3:
        add("SpectralNormalization", vector, layers.Dense(2))
        add("MelSpectrogram", given(100), fft_length=16, sequence_stride=8, num_mel_bins=4)
        frames = {"frame_length": 16, "window": None, "padding": pick("same", "valid")}
        add("STFTSpectrogram", given(100, 2), expand_dims=flag(), **frames)
    return keras.Model(list(inputs.values()), outputs)
