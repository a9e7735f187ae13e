"""The original ResNets without timm, whose import takes longer than all the rest of naming a photo."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pairspace.backbones.stages import Stage, map_stage

_BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}


class BareResNet(nn.Module):
    """Its tensors have timm's names, so the same weights hash alike."""

    pretrained_cfg: ClassVar[dict[str, Any]] = {"input_size": (3, 224, 224)}

    def __init__(self, depth: int, state: Mapping[str, Tensor]) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            self.conv1, self.bn1 = _convolution(state["conv1.weight"], 2)
            for stage, count in enumerate(_BLOCKS[depth], 1):
                strides = [1 + (stage > 1), *[1] * (count - 1)]
                blocks = (_Block(state, f"layer{stage}.{place}.", stride) for place, stride in enumerate(strides))
                self.add_module(f"layer{stage}", nn.Sequential(*blocks))
        self.load_state_dict({name: each for name, each in state.items() if not name.startswith("fc.")})

    def run_stages(self, images: Tensor) -> list[Stage]:
        x, stages = F.max_pool2d(self.bn1(self.conv1(images)).relu(), 3, 2, 1), []
        for number in (1, 2, 3, 4):
            stages.append(map_stage(x := self.get_submodule(f"layer{number}")(x)))
        return stages


class _Block(nn.Module):
    def __init__(self, state: Mapping[str, Tensor], prefix: str, stride: int) -> None:
        super().__init__()
        self.count = 2 + (f"{prefix}conv3.weight" in state)
        for number in range(1, self.count + 1):  # the first 3 × 3 convolution has the stride
            layers = _convolution(state[f"{prefix}conv{number}.weight"], stride if number == self.count - 1 else 1)
            for kind, layer in zip(("conv", "bn"), layers, strict=True):
                self.add_module(f"{kind}{number}", layer)
        shortcut = state.get(f"{prefix}downsample.0.weight")
        self.downsample = None if shortcut is None else nn.Sequential(*_convolution(shortcut, stride))

    def forward(self, x: Tensor) -> Tensor:
        residual = self.downsample(x) if self.downsample else x
        for number in range(1, self.count + 1):
            x = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(x.relu() if number > 1 else x))
        return (x + residual).relu()


def _convolution(weight: Tensor, stride: int) -> tuple[nn.Conv2d, nn.BatchNorm2d]:
    outputs, inputs, side, _ = weight.shape
    return nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False), nn.BatchNorm2d(outputs)


def resnet_depth(architecture: str) -> int | None:
    """If timm's name is that of an original ResNet."""
    match = re.fullmatch(r"resnet(18|34|50|101|152)(\.\w+)?", architecture)
    return int(match[1]) if match else None


def downloaded_weights(architecture: str) -> Path | None:
    """Where timm has put them."""
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(f"timm/{architecture}", "model.safetensors")
    return Path(found) if isinstance(found, str) else None
