"""ResNet in PyTorch."""

from torch import Tensor, nn

from orchestrator.job import Context, TorchJob
from orchestrator.workloads import images, settings_for
from orchestrator.workloads.resnet.layout import Convolution, blocks, shrinks_first, stem
from orchestrator.workloads.torch_parts import image_job


def normalised(inputs: int, conv: Convolution) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, conv.channels, conv.kernel, conv.stride, conv.kernel // 2, bias=False),
        nn.BatchNorm2d(conv.channels),
    )


class Block(nn.Module):
    def __init__(self, inputs: int, path: list[Convolution], shortcut: Convolution | None) -> None:
        super().__init__()
        self.path, channels = nn.Sequential(), inputs
        for conv in path[:-1]:
            self.path.extend([normalised(channels, conv), nn.ReLU()])
            channels = conv.channels
        self.path.append(normalised(channels, path[-1]))
        nn.init.zeros_(self.path[-1][1].weight)  # Each block starts as its shortcut, so that any depth trains.
        self.shortcut = normalised(inputs, shortcut) if shortcut else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.path(x) + self.shortcut(x)).relu()


def build(ctx: Context) -> TorchJob:
    settings = settings_for("resnet", ctx)
    data, channels = images.load(settings, ctx, channels=3, channels_first=True), settings.size
    model = nn.Sequential(normalised(3, stem(settings.size, settings.image_size)), nn.ReLU())
    if shrinks_first(settings.image_size):
        model.append(nn.MaxPool2d(3, stride=2, padding=1))
    for path, shortcut in blocks(settings.size, settings.depth):
        model.append(Block(channels, path, shortcut))
        channels = path[-1].channels
    model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, data.classes)])
    return image_job(model, data.batches, settings, ctx, shard=[Block])
