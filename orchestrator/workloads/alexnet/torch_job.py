"""AlexNet in PyTorch."""

from torch import nn

from orchestrator.job import Context, TorchJob
from orchestrator.workloads import images, settings_for
from orchestrator.workloads.alexnet.layout import CONVOLUTIONS, DENSE_WIDTHS, pool_window
from orchestrator.workloads.torch_parts import image_job


def build(ctx: Context) -> TorchJob:
    settings = settings_for("alexnet", ctx)
    data, width = images.load(settings, ctx, channels=3, channels_first=True), settings.size
    model, channels, side = nn.Sequential(), 3, settings.image_size
    for conv in CONVOLUTIONS:
        model.extend([nn.Conv2d(channels, conv.widths * width, conv.kernel, conv.stride, conv.padding), nn.ReLU()])
        channels, side = conv.widths * width, (side + 2 * conv.padding - conv.kernel) // conv.stride + 1
        if conv.pooled:
            model.append(nn.MaxPool2d(pool_window(side), stride=2))
            side = (side - pool_window(side)) // 2 + 1
    dense = DENSE_WIDTHS * width
    model.extend([nn.Flatten(), nn.Linear(channels * side**2, dense), nn.ReLU(), nn.Linear(dense, dense), nn.ReLU()])
    model.append(nn.Linear(dense, data.classes))
    return image_job(model, data.batches, settings, ctx, shard=[nn.Linear])
