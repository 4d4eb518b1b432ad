"""A quick part of benchmarks/zoo.py."""

import os

import architectures
import pytest
import zoo

import secateur


@pytest.mark.parametrize(
    ("spec", "library"),
    [
        ("torchvision:shufflenet_v2_x0_5", "torchvision"),
        ("timm:ghostnet_050", "timm"),
        ("timm:mobilevit_xxs", "timm"),
        ("smp:FPN", "segmentation_models_pytorch"),
        ("ultralytics:yolov8n", "ultralytics"),
    ],
)
def test_a_real_architecture(spec, library, monkeypatch, tmp_path):
    monkeypatch.setenv("YOLO_OFFLINE", "1")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    pytest.importorskip(library)
    row = zoo.check(spec, runtime=secateur.Runtime("torch"))
    assert row["outcome"] == "ok", row.get("traceback", row)


def test_a_crash_is_recorded_and_the_run_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(architectures, "build", lambda spec: os._exit(1))
    specs = ["timm:first", "timm:second"]
    zoo.run(specs, tmp_path)
    assert "| crash: died or hung | 2 |" in zoo.table(specs, tmp_path)
