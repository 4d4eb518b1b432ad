"""How close pruned outputs stay to the original's, on published weights and images held out of calibration.

python benchmarks/fidelity.py DATA [MODEL ...]

DATA holds ImageNet images in a train and a test split. Nothing is trained, and no label is used.
"""

import argparse

import torch
import torch.nn.functional as F
from torchvision.ops import box_convert, box_iou

import secateur
from secateur.data.images import ImageDataset, Preprocessing, open_splits

MODELS = ["microsoft/resnet-50", "facebook/detr-resnet-50", "facebook/dinov2-small"]
# DETR's own 800 pixels would cost thirteen times as much.
DETECTION = Preprocessing((224, 224), 1.0, "bilinear", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), True)


@torch.no_grad()
def outputs(model, images):
    batches = [model(batch) for batch in images.split(8)]
    keys = batches[0].keys() & {"logits", "pred_boxes", "pooler_output"}
    return {key: torch.cat([x[key] for x in batches]) for key in keys}


def closeness(original, pruned):
    if "logits" not in original:
        wanted, got = (x["pooler_output"] for x in (original, pruned))
        return f"feature cosine {F.cosine_similarity(wanted, got).mean():.3f}"
    wanted, got = (x["logits"] - x["logits"].mean(-1, keepdim=True) for x in (original, pruned))
    cosine = f"logit cosine {F.cosine_similarity(wanted, got, -1).mean():.3f}"
    if "pred_boxes" not in original:
        return f"{cosine}, same class for {(wanted.argmax(-1) == got.argmax(-1)).float().mean():.1%}"
    found = _found_again(original, pruned)
    return f"{cosine}, {found.float().mean():.1%} of {len(found)} detections found again"


def _found_again(original, pruned):
    """For each box that the original scores over 0.7: has the other one of its class over 0.5, at IoU 0.5?"""
    found = []
    for image in range(len(original["logits"])):
        boxes, classes = _detections(original, image, 0.7)
        others, other_classes = _detections(pruned, image, 0.5)
        found.append(((box_iou(boxes, others) > 0.5) & (classes[:, None] == other_classes)).any(1))
    return torch.cat(found)


def _detections(output, image, threshold):
    scores, classes = output["logits"][image].softmax(-1)[:, :-1].max(-1)
    boxes = box_convert(output["pred_boxes"][image], "cxcywh", "xyxy")
    return boxes[scores > threshold], classes[scores > threshold]


def _sample(images, preprocessing, count):
    dataset = ImageDataset(images, preprocessing, labelled=False)
    chosen = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0))[:count]
    return torch.stack([dataset[index] for index in chosen.tolist()])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--keep-macs", type=float, default=0.8)
    parser.add_argument("--calibration", type=int, default=64)
    parser.add_argument("--held-out", type=int, default=64)
    options = parser.parse_args()
    splits = open_splits(options.data)
    for name in options.models:
        model = secateur.build(f"hf:{name}").eval()
        own = secateur.storage.lineage_of(model).origin.preprocessing
        preprocessing = DETECTION if "detr" in name else own
        data = _sample(splits["train"], preprocessing, options.calibration)
        held_out = _sample(splits["test"], preprocessing, options.held_out)
        original = outputs(model, held_out)
        for method in ("auto", "l1"):
            # A small `test` keeps the report's own figure, which is not used here, from costing much.
            settings = {"epochs": 0, "test": held_out[:2], "runtime": secateur.Runtime("torch")}
            result = secateur.prune(model, data, keep_macs=options.keep_macs, method=method, **settings)
            macs = result.report["macs"]
            figures = closeness(original, outputs(result.model, held_out))
            print(
                f"{name}, {method}: {macs['after'] / macs['before']:.1%} of the MACs, {figures}", flush=True
            )


if __name__ == "__main__":
    main()
