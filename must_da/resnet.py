"""ResNet (He et al., 2016), with the parameter names of the published ImageNet weights."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from must_da.console import UserError
from must_da.downloads import get_pretrained_file
from must_da.names import find_name

BLOCK_COUNTS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}


class ImageNetNormalize(nn.Module):
    """Standardize images (N, 3, H, W) in [0, 1] with ImageNet's channel statistics."""

    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


class ResidualBlock(nn.Module):
    """A basic block (3×3, 3×3 convolutions) or a bottleneck block (1×1, 3×3, 1×1)."""

    def __init__(self, in_channels: int, width: int, stride: int, is_bottleneck: bool) -> None:
        super().__init__()
        # Each convolution is (input channels, output channels, kernel size, stride).
        if is_bottleneck:
            convolutions = [(in_channels, width, 1, 1), (width, width, 3, stride), (width, 4 * width, 1, 1)]
        else:
            convolutions = [(in_channels, width, 3, stride), (width, width, 3, 1)]
        self.depth = len(convolutions)
        self.out_channels = convolutions[-1][1]
        for index, shape in enumerate(convolutions, start=1):
            self.add_module(f"conv{index}", nn.Conv2d(*shape, padding=shape[2] // 2, bias=False))
            self.add_module(f"bn{index}", nn.BatchNorm2d(shape[1]))
        self.downsample = nn.Sequential()
        if stride != 1 or in_channels != self.out_channels:
            self.downsample.append(nn.Conv2d(in_channels, self.out_channels, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(self.out_channels))

    def forward(self, x: Tensor) -> Tensor:
        shortcut = self.downsample(x)
        for index in range(1, self.depth + 1):
            x = getattr(self, f"conv{index}")(x)
            x = getattr(self, f"bn{index}")(x)
            if index == self.depth:
                x = x + shortcut
            x = F.relu_(x)
        return x


class ResNet(nn.Module):
    """Map images (N, 3, H, W) to logits (N, output_count), or to pooled features if output_count is 0."""

    def __init__(self, depth: int, output_count: int = 0) -> None:
        super().__init__()
        self.depth = depth
        self.normalize = ImageNetNormalize()
        self.conv1 = nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        channels = 64
        for stage, block_count in enumerate(BLOCK_COUNTS[depth]):
            blocks = nn.Sequential()
            for index in range(block_count):
                stride = 2 if stage > 0 and index == 0 else 1
                block = ResidualBlock(channels, 64 * 2**stage, stride, is_bottleneck=depth >= 50)
                blocks.append(block)
                channels = block.out_channels
            self.add_module(f"layer{stage + 1}", blocks)
        self.fc = nn.Linear(channels, output_count) if output_count else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv1(self.normalize(x))
        x = F.relu_(self.bn1(x))
        x = F.max_pool2d(x, 3, stride=2, padding=1)
        for stage in range(1, 5):
            x = getattr(self, f"layer{stage}")(x)
        return self.fc(x.mean(dim=(2, 3)))


def parse_resnet_depth(name: str) -> int:
    choices = [f"resnet{depth}" for depth in BLOCK_COUNTS]
    return int(find_name(name, choices, "ResNet").removeprefix("resnet"))


def load_imagenet_weights(resnet: ResNet, path: str = "") -> None:
    """Load all layers except the last from the safetensors file at `path`, or by default from the hub."""
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    repository = f"timm/resnet{resnet.depth}.tv_in1k"
    path = path or get_pretrained_file(repository, "model.safetensors", remedy="pass that file as --weights")
    try:
        weights = {name: value for name, value in load_file(path).items() if not name.startswith("fc.")}
        resnet.load_state_dict(weights | resnet.fc.state_dict(prefix="fc."))
    except (SafetensorError, RuntimeError) as error:
        raise UserError(f"{path} has no ResNet-{resnet.depth} weights; check --weights and --backbone") from error
