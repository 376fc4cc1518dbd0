"""The small convolutional network in PyTorch."""

from torch import nn

from orchestrator.job import Context, TorchJob
from orchestrator.workloads import images, settings_for
from orchestrator.workloads.torch_parts import image_job


def build(ctx: Context) -> TorchJob:
    settings = settings_for("cnn", ctx)
    data, width = images.load(settings, ctx, channels=1, channels_first=True), settings.size
    model, channels, side = nn.Sequential(), 1, settings.image_size
    for layer in range(settings.depth):
        outputs, padding = width * min(layer + 1, 2), int(layer >= 2)  # Added layers keep the image's size.
        model.extend([nn.Conv2d(channels, outputs, 3, padding=padding), nn.ReLU()])
        channels, side = outputs, side - 2 + 2 * padding
    model.extend([nn.MaxPool2d(2), nn.Flatten(), nn.Linear(channels * (side // 2) ** 2, 4 * width), nn.ReLU()])
    model.append(nn.Linear(4 * width, data.classes))
    return image_job(model, data.batches, settings, ctx, shard=[nn.Conv2d, nn.Linear])
