"""Prune a U-Net, with intersection over union as the score and a loss of its own."""

import torch
import torch.nn.functional as F
from shapes import block, squares, trained
from torch import nn

import secateur


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = block(3, 16)
        self.deep = nn.Sequential(block(16, 32, stride=2), block(32, 32), nn.ConvTranspose2d(32, 16, 2, 2))
        self.head = nn.Sequential(block(32, 16), nn.Conv2d(16, 1, 1))

    def forward(self, images):
        skip = self.stem(images)
        return {"mask": self.head(torch.cat([skip, self.deep(skip)], 1))[:, 0]}


def loss(output, masks):
    return F.binary_cross_entropy_with_logits(output["mask"], masks.float())


def main():
    torch.manual_seed(0)
    images, masks, _ = squares(128)
    val_images, val_masks, _ = squares(64)
    model = trained(UNet(), images, masks, loss, epochs=4)

    @torch.no_grad()
    def overlap(model):
        found = model(val_images)["mask"] > 0
        return 100 * (found & val_masks).sum() / (found | val_masks).sum()

    return secateur.prune(
        model, (images, masks), keep_macs=0.5, evaluate=overlap, loss=loss, epochs=1, device="cpu"
    )


if __name__ == "__main__":
    print(main())
