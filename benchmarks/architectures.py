"""The networks that zoo.py prunes, by name, with random weights."""

import math
from collections import defaultdict
from contextlib import contextmanager, suppress

import timm
import torch
import torchvision
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

_LISTED = {
    "torchvision": """alexnet vgg16_bn resnet50 resnext50_32x4d densenet121 googlenet squeezenet1_1
        mobilenet_v2 mobilenet_v3_small shufflenet_v2_x1_0 efficientnet_b0 regnet_y_400mf convnext_tiny
        vit_b_32 swin_t deeplabv3_mobilenet_v3_large fcn_resnet50""",
    "timm": """resnet18 ghostnet_100 res2net50_26w_4s resnest14d repvgg_a0 cspresnet50 tf_efficientnetv2_b0
        mobilenetv4_conv_small mobilevit_xxs deit_tiny_patch16_224""",
    "smp": "Unet FPN",
    "ultralytics": "yolov8n yolo11n",
    "transformers": "ResNetForImageClassification",
}
LISTED = [f"{library}:{name}" for library, names in _LISTED.items() for name in names.split()]


def build(spec):
    library, name = spec.split(":")
    if library == "timm":
        return timm.create_model(name)
    if library == "torchvision":
        options = {"weights_backbone": None} if _task(spec) in ("detection", "segmentation") else {}
        if _task(spec) == "detection" and "ssd" not in name:  # they would enlarge any input to 800 pixels
            options |= {"min_size": 128, "max_size": 128}
        if "rcnn" in name:
            options |= {"rpn_post_nms_top_n_test": 32, "box_detections_per_img": 4, "box_score_thresh": 0.0}
        return torchvision.models.get_model(name, **options)
    if library == "smp":
        import segmentation_models_pytorch

        return getattr(segmentation_models_pytorch, name)("resnet18", encoder_weights=None)
    if library == "ultralytics":
        from ultralytics.nn.tasks import DetectionModel

        return DetectionModel(f"{name}.yaml", verbose=False)
    import transformers

    architecture = getattr(transformers, name)
    return architecture(architecture.config_class())


def input_shapes(spec, model):
    """For one sample, the shape of each argument. There is an entry for each size to try, the least first."""
    task = _task(spec)
    if task == "video":
        return [[(3, 16, side, side)] for side in (32, 224)]
    if task == "optical_flow":
        return [[(3, 128, 128)] * 2]
    if task == "detection":
        return [[(3, 128, 128)]]
    side = 299 if "inception" in spec else 224
    usual = getattr(model, "pretrained_cfg", {}).get("input_size", (3, side, side))
    return [[shape] for shape in [*((3, side, side) for side in (64, 96, 128)), usual]]


def targets(spec, size):
    """The further arguments that torchvision's detectors need in training."""
    if _task(spec) != "detection":
        return ()
    truth = {
        "boxes": torch.tensor([[8.0, 8, 100, 100]]),
        "labels": torch.tensor([1]),
        "masks": torch.ones(1, 128, 128, dtype=torch.uint8),
        "keypoints": torch.tensor([50.0, 50, 1]).repeat(1, 17, 1),
    }
    return ([truth] * size,)


def _task(spec):
    library, name = spec.split(":")
    return (
        torchvision.models.get_model_builder(name).__module__.split(".")[2]
        if library == "torchvision"
        else ""
    )


def smallest_of_each_family():
    """A family is a source module of its library. The smallest has the fewest parameters."""
    families = defaultdict(list)
    for name in torchvision.models.list_models(exclude="quantized_*"):  # these repeat the float families
        size = next(iter(torchvision.models.get_model_weights(name))).meta["num_params"]
        families[torchvision.models.get_model_builder(name).__module__].append((size, name))
    return [
        *(f"timm:{_smallest_in_timm(family)}" for family in timm.list_modules()),
        *sorted(f"torchvision:{min(members)[1]}" for members in families.values()),
    ]


def _smallest_in_timm(family):
    sizes = {}
    for name in timm.list_models(module=family, exclude_filters="test_*"):
        with suppress(OverflowError), _giving_up_above(1.5 * min(sizes.values(), default=math.inf)):
            sizes[name] = sum(parameter.numel() for parameter in timm.create_model(name).parameters())
    return min(sizes, key=sizes.get)


@contextmanager
def _giving_up_above(limit):
    """Build without memory, and only until `limit` parameters have been made."""
    made = {}

    def count(module, name, parameter):
        made[module, name] = parameter.numel()
        if sum(made.values()) > limit:
            raise OverflowError

    with register_module_parameter_registration_hook(count), torch.device("meta"), _WithoutInitialising():
        yield


class _WithoutInitialising(TorchFunctionMode):
    """Skips in-place operators, which are slow on the meta device."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__.endswith("_") and not func.__name__.endswith("__"):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))
