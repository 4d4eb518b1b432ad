"""A tiny detector, and images of bright squares that it can learn to find."""

import torch
import torch.nn.functional as F
from torch import nn

SIDE, STRIDE = 32, 8


def unit(inputs, outputs, stride):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU())


class Detector(nn.Module):
    """Each cell gives its distances to a box's four sides, and a score for red and for green."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(unit(3, 16, 2), unit(16, 32, 2), unit(32, 32, 2), unit(32, 32, 1))
        self.head = nn.Conv2d(32, 6, 1)

    def forward(self, images):
        raw = self.head(self.body(images))
        rows, columns = torch.meshgrid(torch.arange(raw.shape[2]), torch.arange(raw.shape[3]), indexing="ij")
        centres = STRIDE * (torch.stack([columns, rows], -1).flatten(0, 1).to(raw) + 0.5)
        raw = raw.flatten(2).transpose(1, 2)
        corners = [centres - STRIDE * raw[..., :2], centres + STRIDE * raw[..., 2:4]]
        return torch.cat([*corners, raw[..., 4:].sigmoid()], -1)


def decode(output):
    return output[..., :4], output[..., 4:]


def squares(count, seed=0):
    chance, samples = torch.Generator().manual_seed(seed), []
    for _ in range(count):
        image = 0.2 * torch.rand(3, SIDE, SIDE, generator=chance)
        left, top, size, label = (int(torch.randint(n, (), generator=chance)) for n in (16, 16, 6, 2))
        size += 11
        image[label, top : top + size, left : left + size] = 1
        box = torch.tensor([[left, top, left + size, top + size]]).float()
        samples.append((image, {"boxes": box, "labels": torch.tensor([label])}))
    return samples


def trained():
    torch.manual_seed(0)
    model, samples = Detector(), squares(512)
    images = torch.stack([image for image, _ in samples])
    boxes, labels = (torch.cat([target[key] for _, target in samples]) for key in ("boxes", "labels"))
    cells = ((boxes[:, :2] + boxes[:, 2:]) / 2 // STRIDE).long() @ torch.tensor([1, SIDE // STRIDE])
    optimiser = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.02, total_steps=200)
    for rows in torch.randint(len(images), (200, 32)):
        corners, scores = decode(model(images[rows]))
        wanted, own = torch.zeros_like(scores), torch.arange(len(rows))
        wanted[own, cells[rows], labels[rows]] = 1
        loss = (
            20 * F.binary_cross_entropy(scores, wanted)
            + F.l1_loss(corners[own, cells[rows]], boxes[rows]) / 4
        )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    return model.eval()
