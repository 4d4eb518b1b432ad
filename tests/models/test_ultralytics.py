import subprocess
import sys

import pytest
import torch
from detecting import squares
from PIL import Image

import secateur
from secateur.backends import OnnxModel
from secateur.calibration import EngineConfig

ultralytics = pytest.importorskip("ultralytics")
pytestmark = pytest.mark.usefixtures("brief_timing")

SIZE = 64
QUICK = secateur.methods.Auto(config=EngineConfig(detector_samples=1))
TRAINING = {
    "epochs": 1,
    "imgsz": SIZE,
    "batch": 8,
    "workers": 0,
    "plots": False,
    "amp": False,
    "device": "cpu",
}


def count(model):
    return sum(x.numel() for x in model.parameters())


@pytest.fixture(autouse=True)
def _keep_threads(monkeypatch):
    """Ultralytics takes every core whenever it picks a device."""
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, (image, target) in enumerate(squares(24)):
        split = "train" if number < 16 else "val"
        for kind in ("images", "labels"):
            (tmp_path / kind / split).mkdir(parents=True, exist_ok=True)
        Image.fromarray((255 * image).byte().permute(1, 2, 0).numpy()).save(f"images/{split}/{number}.png")
        low, high = target["boxes"].view(2, 2) / 32
        row = [int(target["labels"]), *((low + high) / 2).tolist(), *(high - low).tolist()]
        (tmp_path / f"labels/{split}/{number}.txt").write_text(" ".join(map(str, row)))
    (tmp_path / "data.yaml").write_text(
        f"path: {tmp_path}\ntrain: images/train\nval: images/val\nnames: [red, green]"
    )
    return "data.yaml"


def checkpoint(name):
    model = ultralytics.YOLO(f"{name}.yaml")
    for norm in model.model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = 1
    model.model.train()(torch.rand(8, 3, SIZE, SIZE))  # as built, its signal dies away
    model.model.names = dict(enumerate(["red", "green", *map("class {}".format, range(78))]))
    torch.save({"model": model.model, "train_args": {"imgsz": SIZE}}, "best.pt")
    return "best.pt"


def test_a_yolo_object_goes_through_prune_val_export_and_train(data, tmp_path):
    whole = ultralytics.YOLO(checkpoint("yolov8n"))
    result = secateur.prune(whole, data, keep_macs=0.6, allow=["factors"], method=QUICK)
    small, images = result.model, torch.rand(1, 3, SIZE, SIZE)
    assert type(small) is ultralytics.YOLO
    assert any(layer["rank"] for layer in result.report["layers"])
    assert (size := count(small)) < 0.9 * count(whole)

    wanted = small.model(images)[0]
    file = small.export(format="onnx", simplify=False)
    assert file.endswith("best-pruned.onnx")
    torch.testing.assert_close(OnnxModel(file)(images), wanted, atol=0.02, rtol=0.01)

    small.train(data=data, project=tmp_path, **TRAINING)
    assert 0.9 * size < count(small) < size  # it has two classes now, and not eighty
    assert small.val(data=data, plots=False, project=tmp_path).box.map >= 0
    assert len(small.predict(images)) == 1


def test_the_commands_checkpoint_stays_small_in_a_process_that_never_imports_secateur(data):
    command = (
        f"prune yolo:{checkpoint('yolo11n')} --data {data} --keep-macs 0.7 --method l1 --set repair=false"
    )
    subprocess.run(
        [sys.executable, "-m", "secateur", *command.split(), "--epochs", "0", "--out", "out"], check=True
    )
    rebuild = """
from ultralytics import YOLO
from ultralytics.nn.tasks import DetectionModel
saved = YOLO("out/yolo.pt").model
rebuilt = DetectionModel(saved.yaml, verbose=False)
whole = rebuilt.info()[1]
rebuilt.load(saved)
assert rebuilt.info()[1] == saved.info()[1] < 0.9 * whole
"""
    subprocess.run([sys.executable, "-c", rebuild], check=True)
    with pytest.raises(secateur.SecateurError, match="only if you name it"):
        secateur.load("out")


@pytest.mark.parametrize("name", ["yolov8n", "yolo11n"])
@pytest.mark.usefixtures("data")
def test_an_unpruned_model_exports_for_any_size(name):
    model = ultralytics.YOLO(checkpoint(name))
    secateur.export(model, torch.rand(2, 3, SIZE, SIZE), "whole.onnx")
    assert OnnxModel("whole.onnx")(torch.rand(1, 3, 96, 32)).shape == (1, 84, 63)


def test_a_name_that_is_no_file_is_not_fetched():
    with pytest.raises(secateur.SecateurError, match=r"no such \.pt file"):
        secateur.build("yolo:yolov8n.pt")
