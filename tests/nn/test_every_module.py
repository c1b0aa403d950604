import pickle

import pytest
import torch
from torch.testing import assert_close

from tf2torch import nn
from tf2torch.nn.encoding import Encoder

HARD = {"recurrent_activation": "keras3_hard_sigmoid"}
SPATIAL = {"Conv": (2, 4, 3, 2), "ConvTranspose": (2, 4, 3, 2), "MaxPool": (3, 2), "AvgPool": (3, 2)}
EXAMPLES = {  # arguments, keywords and an input's shape
    **{
        f"Same{kind}{rank}d": (arguments, {}, (2, 2, *(4, 5, 6)[:rank]))
        for kind, arguments in SPATIAL.items()
        for rank in (1, 2, 3)
    },
    "SeparableConv2d": ((2, 4, 3, 2), {"padding": "same"}, (2, 2, 4, 5)),
    "GRU": ((3, 4, 2), {"bidirectional": True, "reset_after": False}, (2, 2, 3)),
    "LSTM": ((3, 4, 2), {"proj_size": 2, **HARD}, (2, 2, 3)),
    "GRUCell": ((3, 4), {"reset_after": False}, (2, 3)),
    "LSTMCell": ((3, 4), HARD, (2, 3)),
    "ConvLSTM2d": ((2, 3, 2), HARD, (2, 2, 2, 4, 5)),
    "Normalization": ((5,), {}, (2, 5)),
    "PReLU": (((2, 4, 5),), {}, (2, 2, 4, 5)),
    "ResizeBilinearV1": (((7, 3),), {}, (2, 2, 4, 5)),
    "DepthToSpace": ((2,), {}, (2, 8, 4, 5)),
    "SpaceToDepth": ((2,), {}, (2, 3, 4, 6)),
}
# They have no gradients, and test_preprocessing.py has the rest.
PREPROCESSING = [name for name in nn.__all__ if issubclass(getattr(nn, name), Encoder)]


@pytest.fixture(params=[name for name in nn.__all__ if name not in PREPROCESSING])
def example(request):
    torch.manual_seed(0)
    arguments, keywords, shape = EXAMPLES[request.param]
    return getattr(nn, request.param)(*arguments, **keywords), torch.randn(shape)


def test_gradients_reach_every_parameter(example):
    module, x = example
    output = module(x.requires_grad_())
    if isinstance(module, torch.nn.RNNCellBase):
        output = module(x, output)  # weight_hh has no effect on a zero state
    (output[0] if isinstance(output, tuple) else output).square().sum().backward()
    for name, tensor in [("input", x), *module.named_parameters()]:
        assert tensor.grad.isfinite().all() and tensor.grad.any(), name


@pytest.mark.filterwarnings("ignore:The tensor attributes")  # torch's own RNNs warn alike
def test_export(example):
    module, x = example
    exported, other = torch.export.export(module, (x,)).module(), torch.randn_like(x)
    assert_close(exported(other), module(other))


def test_pickle(example):
    module, x = example
    restored = pickle.loads(pickle.dumps(module))
    assert repr(restored) == repr(module)
    assert_close(restored(x), module(x))
