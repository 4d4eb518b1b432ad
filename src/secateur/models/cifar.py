"""The VGGs and ResNets for 32×32 images that the pruning literature measures."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from secateur.data.images import Preprocessing
from secateur.errors import SecateurError
from secateur.models.family import Family
from secateur.models.origin import Origin
from secateur.models.weights import Weights

_VGG_CONVS_PER_STAGE = {"vgg16": (2, 2, 3, 3, 3), "vgg19": (2, 2, 4, 4, 4)}
_RESNET_BLOCKS_PER_STAGE = {f"resnet{6 * blocks + 2}": blocks for blocks in (3, 5, 7, 9, 18)}
_CIFAR10 = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


class VGG(nn.Module):
    def __init__(
        self, convs: tuple[int, ...], classes: int = 10, width: float = 1, channels: int = 3
    ) -> None:
        super().__init__()
        self.features = nn.Sequential()
        for stage, (count, filters) in enumerate(
            zip(convs, _scaled(width, 64, 128, 256, 512, 512), strict=True)
        ):
            if stage:
                self.features.append(nn.MaxPool2d(2))
            for _ in range(count):
                self.features.extend([_conv(channels, filters), nn.BatchNorm2d(filters), nn.ReLU()])
                channels = filters
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.classifier = nn.Sequential(
            nn.Linear(channels, channels),
            nn.ReLU(),
            nn.Linear(channels, channels),
            nn.ReLU(),
            nn.Linear(channels, classes),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.classifier(self.pool(self.features(x)).flatten(1))


class PaddedShortcut(nn.Module):
    """Halves the resolution and adds zero channels. The zeros are buffers, so that they can be pruned."""

    before: torch.Tensor
    after: torch.Tensor

    def __init__(self, added: int) -> None:
        super().__init__()
        self.register_buffer("before", torch.zeros(1, added // 2, 1, 1), persistent=False)
        self.register_buffer("after", torch.zeros(1, added - added // 2, 1, 1), persistent=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x[:, :, ::2, ::2]
        n, _, h, w = x.shape
        return torch.cat([self.before.expand(n, -1, h, w), x, self.after.expand(n, -1, h, w)], 1)


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = _conv(inputs, outputs, stride)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = _conv(outputs, outputs)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.shortcut = nn.Identity() if stride == 1 else PaddedShortcut(outputs - inputs)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        inner = F.relu(self.bn1(self.conv1(x)))
        return F.relu(self.bn2(self.conv2(inner)) + self.shortcut(x))


class ResNet(nn.Module):
    """He et al. (2016), section 4.2."""

    def __init__(self, blocks: int, classes: int = 10, width: float = 1, channels: int = 3) -> None:
        super().__init__()

        def stage(inputs: int, outputs: int, stride: int) -> nn.Sequential:
            first = BasicBlock(inputs, outputs, stride)
            return nn.Sequential(first, *(BasicBlock(outputs, outputs, 1) for _ in range(blocks - 1)))

        narrow, middle, wide = _scaled(width, 16, 32, 64)
        self.conv1 = _conv(channels, narrow)
        self.bn1 = nn.BatchNorm2d(narrow)
        self.layer1 = stage(narrow, narrow, 1)
        self.layer2 = stage(narrow, middle, 2)
        self.layer3 = stage(middle, wide, 2)
        self.linear = nn.Linear(wide, classes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.layer3(self.layer2(self.layer1(F.relu(self.bn1(self.conv1(x))))))
        return self.linear(F.adaptive_avg_pool2d(x, 1).flatten(1))


class Cifar(Family):
    prefix = "cifar"
    options = frozenset({"classes", "width", "channels"})

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._require_known(name, [*_VGG_CONVS_PER_STAGE, *_RESNET_BLOCKS_PER_STAGE])

    def origin(self, weights: Weights | None) -> Origin:
        options: dict[str, Any] = {"classes": len(_CIFAR10), "width": 1.0, "channels": 3}
        shapes = [tensor.shape for tensor in (weights or {}).values() if tensor.ndim == 4]
        if shapes:
            widest = 512 if self.name in _VGG_CONVS_PER_STAGE else 64
            options["width"] = max(shape[0] for shape in shapes) / widest
        return Origin(self.spec, options, Preprocessing((32, 32)), list(_CIFAR10))

    def architecture(self, options: dict[str, Any]) -> nn.Module:
        if self.name in _VGG_CONVS_PER_STAGE:
            return VGG(_VGG_CONVS_PER_STAGE[self.name], **options)
        return ResNet(_RESNET_BLOCKS_PER_STAGE[self.name], **options)

    def published(self, channels: int | None) -> Weights:
        raise SecateurError(f"{self.spec}: there are no published weights; give --weights, or train it first")


def _scaled(width: float, *filters: int) -> list[int]:
    return [max(1, int(count * width)) for count in filters]


def _conv(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv
