"""ResNet-50 with random weights, and a small perceptron, as traced TorchScript."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks.originals import RESNET, SMALL, Images, main

IMAGE = [3, 224, 224]


def conv_norm(channels: int, out: int, size: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(channels, out, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out))


class Bottleneck(nn.Module):
    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.path = nn.Sequential(
            *(conv_norm(channels, width, 1), nn.ReLU(inplace=True)),
            *(conv_norm(width, width, 3, stride), nn.ReLU(inplace=True)),
            conv_norm(width, 4 * width, 1),
        )
        same = channels == 4 * width
        self.shortcut = nn.Identity() if same else conv_norm(channels, 4 * width, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.path(x).add_(self.shortcut(x)).relu_()


class ResNet50(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers, channels = (
            [conv_norm(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)],
            64,
        )
        for stage, blocks in enumerate((3, 4, 6, 3)):
            for block in range(blocks):
                layers.append(Bottleneck(channels, 64 << stage, 2 if stage and not block else 1))
                channels = 256 << stage
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)
        self.layers = nn.Sequential(*layers, *head)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layers(x)


def save(folder: Path) -> None:
    torch.manual_seed(0)
    small = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 4))
    torch.jit.trace(small.eval(), torch.zeros(1, 32)).save(folder / SMALL)
    torch.jit.trace(ResNet50().eval(), torch.zeros(1, *IMAGE)).save(folder / RESNET)


def load(folder: Path) -> Callable[[Images], Any]:
    model = torch.jit.load(folder / RESNET)
    return torch.inference_mode()(lambda images: model(torch.from_numpy(images)).numpy())


if __name__ == "__main__":
    main(save, load, IMAGE)
