"""ResNet-18 (He and others, 2015), with torchvision's layer names."""

from collections import OrderedDict

import torch
from torch import nn

IMAGE_SHAPE = (3, 224, 224)
CLASSES = 1000


class _Block(nn.Module):
    def __init__(self, channels_in: int, channels: int) -> None:
        super().__init__()
        stride = channels // channels_in
        self.conv1, self.bn1 = nn.Conv2d(channels_in, channels, 3, stride, 1, bias=False), nn.BatchNorm2d(channels)
        self.conv2, self.bn2 = nn.Conv2d(channels, channels, 3, 1, 1, bias=False), nn.BatchNorm2d(channels)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend([nn.Conv2d(channels_in, channels, 1, stride, bias=False), nn.BatchNorm2d(channels)])

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        residual = self.bn2(self.conv2(self.bn1(self.conv1(features)).relu_()))
        return residual.add_(self.downsample(features)).relu_()


def resnet18() -> nn.Module:
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False),
        bn1=nn.BatchNorm2d(64),
        relu=nn.ReLU(inplace=True),
        maxpool=nn.MaxPool2d(3, 2, 1),
    )
    for number, (channels_in, channels) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], start=1):
        layers[f"layer{number}"] = nn.Sequential(_Block(channels_in, channels), _Block(channels, channels))
    layers.update(avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(512, CLASSES))
    return nn.Sequential(layers)
