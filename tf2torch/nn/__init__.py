"""Torch modules for what TensorFlow does differently. Channels come first, as elsewhere in torch.

conv = SameConv2d(3, 64, 7, stride=2)   # (N, 3, 224, 224) -> (N, 64, 112, 112), padded as TensorFlow pads
gru = GRU(8, 16, reset_after=False)     # nn.GRU's parameters, with the arithmetic of TF1's GRUCell
"""

from tf2torch.common.extras import require

require("torch", "tf2torch.nn")

from tf2torch.nn.activations import PReLU  # noqa: E402
from tf2torch.nn.cells import GRUCell, LSTMCell  # noqa: E402
from tf2torch.nn.conv_lstm import ConvLSTM2d  # noqa: E402
from tf2torch.nn.convolutions import (  # noqa: E402
    SameConv1d,
    SameConv2d,
    SameConv3d,
    SameConvTranspose1d,
    SameConvTranspose2d,
    SameConvTranspose3d,
    SeparableConv2d,
)
from tf2torch.nn.encoding import CategoryEncoding, Discretization  # noqa: E402
from tf2torch.nn.hashing import HashedCrossing, Hashing  # noqa: E402
from tf2torch.nn.lookups import IntegerLookup, StringLookup, TextVectorization  # noqa: E402
from tf2torch.nn.norms import Normalization  # noqa: E402
from tf2torch.nn.pooling import (  # noqa: E402
    SameAvgPool1d,
    SameAvgPool2d,
    SameAvgPool3d,
    SameMaxPool1d,
    SameMaxPool2d,
    SameMaxPool3d,
)
from tf2torch.nn.recurrent import GRU, LSTM  # noqa: E402
from tf2torch.nn.resizing import DepthToSpace, ResizeBilinearV1, SpaceToDepth  # noqa: E402

__all__ = [
    "GRU",
    "LSTM",
    "CategoryEncoding",
    "ConvLSTM2d",
    "DepthToSpace",
    "Discretization",
    "GRUCell",
    "HashedCrossing",
    "Hashing",
    "IntegerLookup",
    "LSTMCell",
    "Normalization",
    "PReLU",
    "ResizeBilinearV1",
    "SameAvgPool1d",
    "SameAvgPool2d",
    "SameAvgPool3d",
    "SameConv1d",
    "SameConv2d",
    "SameConv3d",
    "SameConvTranspose1d",
    "SameConvTranspose2d",
    "SameConvTranspose3d",
    "SameMaxPool1d",
    "SameMaxPool2d",
    "SameMaxPool3d",
    "SeparableConv2d",
    "SpaceToDepth",
    "StringLookup",
    "TextVectorization",
]
