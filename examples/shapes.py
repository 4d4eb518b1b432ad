"""Synthetic pictures and a plain training loop, so that the examples need no download."""

import torch
from torch import nn

SIDE = 32


def squares(count):
    """Noisy pictures of one bright square each, its mask, and its box as (x1, y1, x2, y2)."""
    corner, side = torch.randint(0, SIDE // 2, (count, 2)), torch.randint(8, SIDE // 2, (count, 1))
    boxes = torch.cat([corner, corner + side], 1)
    pixels = torch.arange(SIDE)
    inside = (boxes[:, :2, None] <= pixels) & (pixels < boxes[:, 2:, None])
    masks = inside[:, 1, :, None] & inside[:, 0, None, :]
    return masks[:, None] + 0.5 * torch.randn(count, 3, SIDE, SIDE), masks, boxes.float()


def block(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU())


def trained(model, images, targets, loss, epochs):
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(epochs):
        for batch, target in zip(images.split(16), targets.split(16), strict=True):
            optimiser.zero_grad()
            loss(model(batch), target).backward()
            optimiser.step()
    return model.eval()
