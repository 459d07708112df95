"""ResNet (He et al., 2016) without its classifier. Its weights have timm's and torchvision's names."""

from collections import OrderedDict

from torch import Tensor, nn

# name: (block count of each stage, kernel sizes of a block)
RESNETS = {"resnet18": ((2, 2, 2, 2), (3, 3)), "resnet50": ((3, 4, 6, 3), (1, 3, 1))}


def build_resnet(name: str) -> tuple[nn.Module, int]:
    """Return the ResNet called `name`, and the length of its output."""
    stages, kernel_sizes = RESNETS[name]
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=_make_convolution(3, 64, 7, 2),
        bn1=nn.BatchNorm2d(64),
        act1=nn.ReLU(),
        maxpool=nn.MaxPool2d(3, 2, 1),
    )
    channels = 64
    for stage, block_count in enumerate(stages):
        blocks = []
        for index in range(block_count):
            blocks.append(_Block(channels, 64 << stage, kernel_sizes, stride=2 if stage and not index else 1))
            channels = blocks[-1].out_channels
        layers[f"layer{stage + 1}"] = nn.Sequential(*blocks)
    layers["global_pool"] = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return nn.Sequential(layers), channels


class _Block(nn.Module):
    def __init__(self, in_channels: int, width: int, kernel_sizes: tuple[int, ...], stride: int) -> None:
        super().__init__()
        self.out_channels = 4 * width if kernel_sizes[-1] == 1 else width
        widths = [in_channels, *[width] * (len(kernel_sizes) - 1), self.out_channels]
        self._conv_norm_pairs = []
        for index, size in enumerate(kernel_sizes):
            layer_stride = stride if index == kernel_sizes.index(3) else 1
            convolution = _make_convolution(widths[index], widths[index + 1], size, layer_stride)
            norm = nn.BatchNorm2d(widths[index + 1])
            self.add_module(f"conv{index + 1}", convolution)
            self.add_module(f"bn{index + 1}", norm)
            self._conv_norm_pairs.append((convolution, norm))
        nn.init.zeros_(norm.weight)  # Each block starts as its shortcut, which speeds early training.
        self.downsample = (
            nn.Identity()
            if (in_channels, stride) == (self.out_channels, 1)
            else nn.Sequential(
                _make_convolution(in_channels, self.out_channels, 1, stride),
                nn.BatchNorm2d(self.out_channels),
            )
        )

    def forward(self, inputs: Tensor) -> Tensor:
        features = inputs
        for index, (convolution, norm) in enumerate(self._conv_norm_pairs):
            features = norm(convolution(features.relu_() if index else features))
        features += self.downsample(inputs)
        return features.relu_()


def _make_convolution(in_channels: int, out_channels: int, size: int, stride: int) -> nn.Conv2d:
    convolution = nn.Conv2d(in_channels, out_channels, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    return convolution
