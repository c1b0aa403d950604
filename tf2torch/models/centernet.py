"""CenterNet with the Hourglass-104 backbone, with the keys that `centernet.yaml` writes.

model = CenterNet.from_state_dict(safetensors.torch.load_file("centernet.safetensors"))
heads = model(preprocess(rgb))[-1]      # {"hm": (N, classes, H/4, W/4), "wh": ..., "reg": ...}
boxes, scores, classes = decode(heads)  # (N, 100, 4), (N, 100), (N, 100)
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tf2torch.common.errors import Tf2TorchError
from tf2torch.common.extras import require

require("torch", "tf2torch.models.centernet")

import torch  # noqa: E402
from torch import Tensor, nn  # noqa: E402
from torch.nn import functional  # noqa: E402

__all__ = ["CenterNet", "Detections", "decode", "preprocess"]

_LEVEL_WIDTHS = (2, 2, 3, 3, 3, 4)
_STACKS = 2
_STRIDE = 4
_SIDE_MULTIPLE = _STRIDE * 2 ** (len(_LEVEL_WIDTHS) - 1)
_BGR_MEAN = (104.01362025, 114.03422265, 119.9165958)
_BGR_DEVIATION = (73.6027665, 69.89082075, 70.9150767)


class CenterNet(nn.Module):
    """Takes (N, 3, H, W) and returns one dict of heads per stack; the last is the one to decode.

    With `num_classes=None` there are no heads, and each dict holds the stack's `"features"`.
    """

    def __init__(self, width: int = 128, num_classes: int | None = 90, head_width: int | None = None) -> None:
        super().__init__()
        channels = 2 * width
        self.pre = nn.Sequential(_ConvBlock(3, width, 7, stride=2), _Residual(width, channels, stride=2))
        self.kps = nn.ModuleList(_Level([width * n for n in _LEVEL_WIDTHS]) for _ in range(_STACKS))
        self.cnvs = nn.ModuleList(_ConvBlock(channels, channels, 3) for _ in range(_STACKS))
        self.inters = nn.ModuleList(_Residual(channels, channels) for _ in range(_STACKS - 1))
        self.inters_ = nn.ModuleList(_projection(channels, channels) for _ in range(_STACKS - 1))
        self.cnvs_ = nn.ModuleList(_projection(channels, channels) for _ in range(_STACKS - 1))
        self._heads = {} if num_classes is None else {"hm": num_classes, "wh": 2, "reg": 2}
        for name, outputs in self._heads.items():
            stacks = (_head(channels, head_width or channels, outputs) for _ in range(_STACKS))
            self.add_module(name, nn.ModuleList(stacks))

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor]) -> CenterNet:
        """A model of the right size, holding these weights as float32, in evaluation mode."""
        if "pre.0.conv.weight" not in state:
            raise Tf2TorchError("This is no CenterNet state dict: it has no key pre.0.conv.weight.")
        classes, head_width = state["hm.0.1.weight"].shape[:2] if "hm.0.1.weight" in state else (None, None)
        with torch.device("meta"):
            model = cls(state["pre.0.conv.weight"].shape[0], classes, head_width)
        model.to_empty(device=state["pre.0.conv.weight"].device)
        model.load_state_dict(dict(state), strict=True)
        return model.eval()

    def forward(self, images: Tensor) -> list[dict[str, Tensor]]:
        if images.shape[-1] % _SIDE_MULTIPLE or images.shape[-2] % _SIDE_MULTIPLE:
            raise ValueError(f"Sides must be multiples of {_SIDE_MULTIPLE}; got shape {tuple(images.shape)}.")
        x, outputs = self.pre(images), []
        for stack in range(_STACKS):
            features = self.cnvs[stack](self.kps[stack](x))
            heads = {name: getattr(self, name)[stack](features) for name in self._heads}
            outputs.append(heads or {"features": features})
            if stack < _STACKS - 1:
                x = self.inters[stack](torch.relu(self.inters_[stack](x) + self.cnvs_[stack](features)))
        return outputs


class Detections(NamedTuple):
    boxes: Tensor  # (N, K, 4): x1, y1, x2, y2 in input pixels
    scores: Tensor  # (N, K), best first
    classes: Tensor  # (N, K): heatmap channels, from 0


def preprocess(rgb: Any) -> Tensor:
    """From RGB images of shape (H, W, 3) or (N, H, W, 3), valued 0 to 255, to the model's input.

    Pads below and to the right to a multiple of 128, which leaves box coordinates as they are.
    """
    images = rgb.float() if isinstance(rgb, Tensor) else torch.tensor(rgb.copy(), dtype=torch.float32)
    if images.ndim not in (3, 4) or images.shape[-1] != 3:
        raise ValueError(f"Expected (H, W, 3) or (N, H, W, 3); got shape {tuple(images.shape)}.")
    bgr = (images.flip(-1) - images.new_tensor(_BGR_MEAN)) / images.new_tensor(_BGR_DEVIATION)
    batch = bgr.reshape(-1, *bgr.shape[-3:]).permute(0, 3, 1, 2)
    return functional.pad(batch, (0, -batch.shape[3] % _SIDE_MULTIPLE, 0, -batch.shape[2] % _SIDE_MULTIPLE))


def decode(
    heads: Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]], top_k: int = 100, clip: bool = True
) -> Detections:
    """The best boxes of one stack, or of the last of several. As in TensorFlow, they are clipped to the image."""
    if not isinstance(heads, Mapping):
        heads = heads[-1]
    heat = heads["hm"].sigmoid()
    height, width = heat.shape[-2:]
    peaks = heat * (functional.max_pool2d(heat, 3, stride=1, padding=1) == heat)
    scores, flat = peaks.flatten(1).topk(min(top_k, peaks[0].numel()))
    classes, cells = flat // (height * width), flat % (height * width)

    def at_peaks(name: str) -> Tensor:
        return heads[name].flatten(2).gather(2, cells[:, None].expand(-1, 2, -1)).transpose(1, 2)

    centres = torch.stack([cells % width, cells // width], dim=-1) + at_peaks("reg")
    half_sizes = at_peaks("wh").clamp(min=0) / 2
    boxes = torch.cat([centres - half_sizes, centres + half_sizes], dim=-1)
    if clip:
        boxes = boxes.clamp(min=0).minimum(boxes.new_tensor([width, height] * 2))
    return Detections(boxes * _STRIDE, scores, classes)


class _ConvBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1, norm: bool = True) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=not norm)
        self.bn = nn.BatchNorm2d(outputs) if norm else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.bn(self.conv(x)))


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.skip = _projection(inputs, outputs, stride) if stride != 1 or inputs != outputs else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.bn2(self.conv2(torch.relu(self.bn1(self.conv1(x))))) + self.skip(x))


class _Level(nn.Module):
    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        outer, inner = widths[:2]
        self.up1 = nn.Sequential(_Residual(outer, outer), _Residual(outer, outer))
        self.low1 = nn.Sequential(_Residual(outer, inner, stride=2), _Residual(inner, inner))
        at_centre = len(widths) == 2
        self.low2 = nn.Sequential(*(_Residual(inner, inner) for _ in range(4))) if at_centre else _Level(widths[1:])
        self.low3 = nn.Sequential(_Residual(inner, inner), _Residual(inner, outer))

    def forward(self, x: Tensor) -> Tensor:
        joined: Tensor = self.up1(x) + functional.interpolate(self.low3(self.low2(self.low1(x))), scale_factor=2)
        return joined


def _projection(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))


def _head(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(_ConvBlock(inputs, hidden, 3, norm=False), nn.Conv2d(hidden, outputs, 1))
