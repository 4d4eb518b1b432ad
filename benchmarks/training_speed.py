"""Images per second of `fit`, beside a plain PyTorch loop with a DataLoader and torchvision transforms.

python benchmarks/training_speed.py DATA OUT [--model cifar:resnet20] [--images 2560] [--epochs 2]

Both train copies of one model on the same images, and take turns so that a busy machine slows both alike.
The plain loop starts from images already decoded in memory, as torchvision's CIFAR does; `fit` is timed
from outside, with its set-up and its decoding.
"""

import argparse
import copy
import time
from pathlib import Path
from statistics import median

import torch
import torch.nn.functional as F
from comparisons import markdown, write
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from secateur.data import as_samples
from secateur.data.images import ImageDataset, open_splits
from secateur.models import build
from secateur.train import Training, fit


class PlainImages(Dataset):
    def __init__(self, dataset, count):
        preprocessing = dataset.preprocessing
        side = max(preprocessing.size)
        crop = transforms.RandomCrop(side, side // 8) if side <= 64 else transforms.RandomResizedCrop(side)
        self.transform = transforms.Compose(
            [
                crop,
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize(preprocessing.mean, preprocessing.std),
            ]
        )
        self.images = [transforms.functional.to_pil_image(x) for x in dataset.pixels(range(count))]
        self.labels = dataset.labels

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.transform(self.images[index]), self.labels[index]


def plain_loop(model, loader, epochs, device):
    optimiser = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, 0.02, epochs * len(loader), pct_start=0.1, cycle_momentum=False
    )
    model.train()
    for _ in range(epochs):
        for images, labels in loader:
            optimiser.zero_grad()
            loss = F.cross_entropy(model(images.to(device)), labels.to(device))
            loss.backward()
            optimiser.step()
            schedule.step()
    loss.item()  # waits for the device
    return epochs * len(loader.dataset)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="labelled images with a train split")
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="cifar:resnet20")
    parser.add_argument("--width", type=float, default=1.0)
    parser.add_argument("--images", type=int, default=2560)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--workers", type=int, default=0, help="for the plain loop's DataLoader")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    model, origin = build(args.model, width=args.width, pretrained=False)
    images = open_splits(args.data)["train"]
    count = min(args.images, len(images))

    def dataset():
        return ImageDataset(images, origin.preprocessing, origin.class_names)

    def secateur_loop(network, **changes):
        settings = Training(args.epochs, batch_size=args.batch_size, **changes)
        return fit(network, as_samples(dataset(), network)[:count], settings).images

    loader = DataLoader(PlainImages(dataset(), count), args.batch_size, True, num_workers=args.workers)
    contenders = {
        "Plain loop": lambda network: plain_loop(network, loader, args.epochs, args.device),
        "Secateur, float32": lambda network: secateur_loop(network, mixed_precision=False),
        "Secateur, defaults": secateur_loop,
    }
    speeds = {name: [] for name in contenders}
    for _ in range(args.rounds):
        for name, train in contenders.items():
            network = copy.deepcopy(model).to(args.device)
            start = time.perf_counter()
            speeds[name].append(train(network) / (time.perf_counter() - start))

    cells = [f"{median(x):,.0f} ({median(x) / median(speeds['Plain loop']):.2f}×)" for x in speeds.values()]
    write(args.out, "training", speeds, markdown(list(speeds), [cells]))


if __name__ == "__main__":
    main()
