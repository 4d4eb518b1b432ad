"""Prune a one-stage detector, with recall as the score and a loss of its own."""

import torch
import torch.nn.functional as F
from shapes import SIDE, block, squares, trained
from torch import nn
from torchvision.ops import box_iou

import secateur

STRIDE = 4


class Detector(nn.Module):
    """Each cell of a grid gives a score and a box."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(block(3, 16, stride=2), block(16, 32, stride=2), block(32, 32))
        self.scores = nn.Sequential(block(32, 32), nn.Conv2d(32, 1, 1))
        self.offsets = nn.Sequential(block(32, 32), nn.Conv2d(32, 4, 1))
        steps = torch.arange(STRIDE / 2, SIDE, STRIDE)
        self.register_buffer("centres", torch.cartesian_prod(steps, steps).flip(1).repeat(1, 2))

    def forward(self, images):
        features = self.backbone(images)
        boxes = self.centres + STRIDE * self.offsets(features).flatten(2).transpose(1, 2)
        return self.scores(features).flatten(1), boxes


def loss(output, truth):
    """The cell that holds the square's centre is the one that should report it."""
    scores, boxes = output
    column, row = ((truth[:, :2] + truth[:, 2:]) / 2 // STRIDE).long().T
    cell = row * (SIDE // STRIDE) + column
    return F.cross_entropy(scores, cell) + F.l1_loss(boxes[range(len(cell)), cell], truth)


def main():
    torch.manual_seed(0)
    images, _, truth = squares(256)
    val_images, _, val_truth = squares(128)
    model = trained(Detector(), images, truth, loss, epochs=4)

    @torch.no_grad()
    def recall(model):
        scores, boxes = model(val_images)
        best = boxes[range(len(boxes)), scores.argmax(1)]
        return 100 * (box_iou(best, val_truth).diagonal() > 0.5).float().mean()

    return secateur.prune(
        model, (images, truth), keep_macs=0.5, evaluate=recall, loss=loss, epochs=1, device="cpu"
    )


if __name__ == "__main__":
    print(main())
