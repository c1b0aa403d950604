"""Save one awkward model in every container of the installed library. This runs under Python 3.7 and later.

truth.npz has `weights/LAYER/WEIGHT`, Adam's `m/...` and `v/...`, an `input` and its `output`. The names come from the
layers' attributes, so they owe nothing to the order or the names that a file stores.
"""

import sys
from pathlib import Path

import numpy as np

STANDALONE = sys.argv[1].startswith("keras")
if STANDALONE:
    import keras
else:
    import tensorflow as tf

    keras = tf.keras
L = keras.layers
ADAM = {"beta_1": 0.8, "beta_2": 0.95, "epsilon": 1e-4}
KERAS1, KERAS3 = sys.argv[1].startswith("keras1"), sys.argv[1].startswith("keras3")
EAGER = KERAS3 or sys.argv[1].startswith("tf2")
if KERAS1:
    import theano.ifelse  # noqa: F401 - Keras 1 takes it for imported
else:
    import tensorflow as tf

ATTRIBUTES = {name: name for name in ("kernel", "recurrent_kernel", "bias", "moving_mean", "moving_variance")}
if KERAS1:
    ATTRIBUTES = {"W": "kernel", "U": "recurrent_kernel", "b": "bias"}
    ATTRIBUTES.update(running_mean="moving_mean", running_std="moving_variance")
    ATTRIBUTES.update({f"{kind}_{gate}": f"{kind}_{gate}" for kind in "WUb" for gate in "ifco"})
ATTRIBUTES.update(gamma="gamma", beta="beta")


def build(unroll=False):
    def dense(name, **options):
        return L.Dense(3, activation="tanh", name=name, **options)

    def add(parts):
        return L.merge(parts, mode="sum") if KERAS1 else L.add(parts)

    tied, twice = dense("tied"), dense("twice")
    start = keras.layers.Input((3,))
    end = dense("deep_a")(L.BatchNormalization(name="deep_bn")(tied(dense("deep_b")(start))))
    inner = keras.models.Model(start, end, name="inner")
    stack = keras.models.Sequential([dense("upper", input_shape=(3,)), dense("lower")], name="stack")

    image = keras.layers.Input((4, 3, 2), name="image")
    if KERAS1:
        x = L.Convolution2D(2, 3, 2, activation="tanh", dim_ordering="tf", name="conv")(image)
    else:
        x = L.Conv2D(2, (3, 2), activation="tanh", name="conv")(image)
    x = L.Reshape((2, 4))(L.BatchNormalization(name="bn")(x))
    x = L.LSTM(2, return_sequences=True, unroll=unroll, name="memory")(x)
    x = L.Bidirectional(L.SimpleRNN(2, unroll=unroll, name="rnn"), name="both")(x)
    x = dense("fc1")(x)
    left, right = dense("fc3")(x), dense("fc2")(x)
    x = dense("frozen", trainable=False)(add([twice(left), twice(right)]))
    x = dense("fc4")(stack(tied(inner(x))))
    return keras.models.Model(image, L.Dense(2, name="head")(x), name="awkward")


def variables_of(layer, path, found):
    """A layer that is shared goes by the first path that reaches it."""
    if hasattr(layer, "forward_layer"):
        variables_of(layer.forward_layer, f"{path}forward/", found)
        variables_of(layer.backward_layer, f"{path}backward/", found)
    elif hasattr(layer, "layers"):
        for member in sorted(layer.layers, key=lambda member: hasattr(member, "layers")):
            variables_of(member, f"{path}{member.name}/", found)
    else:
        for attribute, name in ATTRIBUTES.items():
            variable = getattr(getattr(layer, "cell", layer), attribute, None)
            is_new = not any(variable is other for other in found.values())
            if is_new and any(variable is weight for weight in layer.weights):
                found[path + name] = variable
    return found


def value_of(variable):
    return np.array(variable.numpy() if EAGER else keras.backend.get_value(variable))


def assign(variable, value):
    if EAGER:
        variable.assign(value)
    else:
        keras.backend.set_value(variable, value)


def moments(model, variable):
    optimizer = model.optimizer
    if hasattr(optimizer, "get_slot"):
        return optimizer.get_slot(variable, "m"), optimizer.get_slot(variable, "v")
    if KERAS3:
        at = optimizer._get_variable_index(variable)
    elif EAGER:
        at = optimizer._index_dict[optimizer._var_key(variable)]
    else:
        trained = model._collected_trainable_weights
        at = trained.index(variable)
        return optimizer.weights[1 + at], optimizer.weights[1 + len(trained) + at]
    return optimizer._momentums[at], optimizer._velocities[at]


def train(model):
    rng = np.random.RandomState(0)
    variables = variables_of(model, "", {})
    assert {id(weight) for weight in model.weights} == {id(variable) for variable in variables.values()}
    for name, variable in variables.items():
        low = 0.5 if name.endswith("variance") else -1
        assign(variable, rng.uniform(low, 1, value_of(variable).shape).astype("float32"))
    model.compile(keras.optimizers.Adam(0.01, **ADAM), "mse", **({"run_eagerly": True} if EAGER else {}))
    images = rng.randn(4, 4, 3, 2).astype("float32")
    for _ in range(2):
        model.train_on_batch(images, rng.randn(4, 2).astype("float32"))
    truth = {"input": images, "output": np.array(model.predict_on_batch(images))}
    for name, variable in variables.items():
        truth[f"weights/{name}"] = value_of(variable)
        if any(variable is weight for weight in model.trainable_weights):
            truth[f"m/{name}"], truth[f"v/{name}"] = map(value_of, moments(model, variable))
    np.savez("truth.npz", **truth)
    return truth


def save_keras_files(model):
    if sys.argv[1] == "keras3.0":  # it fails on any layer that holds two kernels
        keras.models.Model(model.inputs, model.get_layer("memory").output).save("first_layers.h5")
    else:
        model.save("full.h5")
    Path("json").mkdir()
    Path("json/model.json").write_text(model.to_json())
    model.save_weights("json/model.weights.h5" if KERAS3 else "json/model.h5")
    if not KERAS3:
        model.save_weights("weights.h5")
    if KERAS3 or sys.argv[1].startswith("tf2.1"):
        model.save("model.keras", **({"save_format": "keras_v3"} if sys.argv[1] == "tf2.12" else {}))
        model.save_weights("model.weights.h5")


def unrolled(truth):
    """TFLite's converters and the freezer cannot all follow a loop."""
    model = build(unroll=True)
    for name, variable in variables_of(model, "", {}).items():
        assign(variable, truth[f"weights/{name}"])
    return model


def save_from_eager(model, truth):
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    trained = {} if sys.argv[1] == "keras3.0" else {"optimizer": model.optimizer}  # its optimizers are not trackable
    tf.train.Checkpoint(model=model, **trained).write("checkpoint/ckpt")
    if not KERAS3:
        model.save_weights("save_weights/ckpt")
        model.save("saved_model")
    if hasattr(model, "export"):
        model.export("export")
    twin = unrolled(truth)
    function = tf.function(lambda image: twin(image, training=False))
    frozen = convert_variables_to_constants_v2(function.get_concrete_function(tf.TensorSpec((1, 4, 3, 2))))
    Path("frozen.pb").write_bytes(frozen.graph.as_graph_def().SerializeToString())
    Path("model.tflite").write_bytes(tf.lite.TFLiteConverter.from_concrete_functions([frozen]).convert())


def save_from_session(model, truth):
    v1, session = tf.compat.v1, keras.backend.get_session()
    if not STANDALONE:
        model.save_weights("save_weights/ckpt")
    Path("saver").mkdir()
    v1.train.Saver(save_relative_paths=True).save(session, "saver/model.ckpt")
    v1.saved_model.simple_save(session, "saved_model", {"image": model.input}, {"output": model.output})
    keras.backend.clear_session()
    keras.backend.set_learning_phase(0)
    twin, session = unrolled(truth), keras.backend.get_session()
    frozen = v1.graph_util.convert_variables_to_constants(session, session.graph_def, [twin.output.op.name])
    Path("frozen.pb").write_bytes(frozen.SerializeToString())
    if not STANDALONE:
        converter = tf.lite.TFLiteConverter.from_session(session, [twin.input], [twin.output])
        Path("model.tflite").write_bytes(converter.convert())


def main():
    model = build()
    truth = train(model)
    save_keras_files(model)
    if EAGER:
        save_from_eager(model, truth)
    elif not KERAS1:
        save_from_session(model, truth)


if __name__ == "__main__":
    main()
