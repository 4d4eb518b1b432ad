"""The time that `auto` takes to halve the MACs of CIFAR ResNets of growing depth, with random weights.

python benchmarks/depth.py DATA
"""

import argparse
from pathlib import Path

from cases import calibration, open_case, unlabelled
from comparisons import markdown

import secateur

DEPTHS = (20, 56, 110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    model, train, _ = open_case(parser.parse_args().data, "resnet20")
    images = unlabelled(calibration(train))
    secateur.prune(model, images, keep_macs=0.5)  # the first call pays for imports and decoding

    def line(depth):
        network = secateur.build(f"cifar:resnet{depth}", pretrained=False)
        seconds = secateur.prune(network, images, keep_macs=0.5).report["seconds"]
        return [depth, f"{seconds:.1f}", f"{seconds / depth:.3f}"]

    print(markdown(["Depth", "Seconds", "For each layer"], map(line, DEPTHS)))


if __name__ == "__main__":
    main()
