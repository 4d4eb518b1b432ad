"""The trained networks that the benchmarks prune, with their data."""

import secateur
from secateur.data import as_samples
from secateur.data.images import ImageDataset, open_splits
from secateur.storage import lineage_of

SPECS = {
    "resnet20": "cifar:resnet20",
    "resnet56": "cifar:resnet56",
    "resnet18": "timm:resnet18.a1_in1k",
    "resnet50": "timm:resnet50.a1_in1k",
    "mobilenetv2": "timm:mobilenetv2_100.ra_in1k",
    "resnet18-tv": "timm:resnet18.tv_in1k",
    "mobilenetv3": "timm:mobilenetv3_large_100.ra_in1k",
    "efficientnet": "timm:efficientnet_b0.ra_in1k",
}
TITLES = {
    "resnet20": "ResNet-20",
    "resnet56": "ResNet-56",
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
    "mobilenetv2": "MobileNetV2",
    "resnet18-tv": "ResNet-18, `tv_in1k`",
    "mobilenetv3": "MobileNetV3-Large",
    "efficientnet": "EfficientNet-B0",
}


def open_case(data, name):
    """The model, its training split and its test split."""
    is_cifar = SPECS[name].startswith("cifar:")
    weights = next((data / "checkpoints").glob(f"{name}-*")) if is_cifar else None
    model = secateur.build(SPECS[name], weights=weights)
    origin, images = (
        lineage_of(model).origin,
        open_splits(data / ("cifar10" if is_cifar else "imagenet-sample")),
    )
    datasets = (ImageDataset(images[x], origin.preprocessing, origin.class_names) for x in ("train", "test"))
    return model, *(as_samples(dataset, model) for dataset in datasets)


def calibration(train):
    """The images that `prune` draws with its default seed."""
    return train.shuffled(0)[:1024]


def unlabelled(samples):
    return samples.unlabelled()
