"""Count the zoo's float models for which `record` gives stock TensorFlow's outputs.

    python tools/check_zoo_record.py [NAME ...]

With no flags, a model counts if it records without NaN, and if the same choice of tensors, fed the example input,
gives the example's outputs. For the second score, it is given the example input and the manifest's tensor names.
"""

import logging
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

import tf2torch
from tests import zoo
from tf2torch.frontends.trace import Trace

TOLERANCE = 1e-4  # relative L2
NOT_FLOAT = ("lyra_encoder", "okay_nabu", "mlperf_vww_int8", "dataprofiler_sm", "deep_image")


def record(model, folder, **options):
    """The outputs of the trace's first call."""
    call = Trace(tf2torch.record(model.path, folder / "trace", force=True, **options)).probes[0].calls[0]
    outputs = {name: np.array(values) for name, values in call.outputs.items()}
    assert not any(np.isnan(values).any() for values in outputs.values()), "NaN"
    return outputs


def error_of(outputs, expected):
    """Each expected output against the closest one of its size, since the examples name few of them."""

    def distance(values, wanted):
        wanted = wanted.astype("float64").ravel()
        return np.linalg.norm(values.ravel() - wanted) / (np.linalg.norm(wanted) or 1)

    assert len(outputs) == len(expected), f"took {', '.join(outputs)}"
    return max(
        min((distance(values, wanted) for values in outputs.values() if values.size == wanted.size), default=np.inf)
        for wanted in expected
    )


def check(model, folder, is_helped=False):
    given, expected = model.example()
    options = {}
    if is_helped:
        fed = list(given) if "the true input is" in model.notes else None
        options = {"outputs": model.output_tensors or None, "input_tensors": fed}
    try:
        if not is_helped:
            record(model, folder)
        error = error_of(record(model, folder, inputs=given, **options), expected)
    except (tf2torch.Tf2TorchError, AssertionError) as failure:
        return False, " ".join(str(failure).split())[:300]
    return error < TOLERANCE, f"{error:.0e}"


def main(names):
    models = [m for m in zoo.models() if m.has_example and m.name not in NOT_FLOAT and (not names or m.name in names)]
    logging.getLogger("tf2torch").setLevel("ERROR")
    plain = helped = 0
    with tempfile.TemporaryDirectory() as folder:
        for model in models:
            is_right, remark = check(model, Path(folder))
            plain += is_right
            if model.output_tensors or not is_right:
                is_right, second = check(model, Path(folder), is_helped=True)
                remark += f" | with tensor names: {second}"
            helped += is_right
            print(f"{model.name:24} {remark}", flush=True)
    print(f"With no flags: {plain} of {len(models)}. With tensor names: {helped} of {len(models)}.")
    return helped < len(models)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
