import json

import numpy as np
import published


def test_the_published_experiments_run_at_a_tiny_size(tmp_path, monkeypatch):
    pixels, labels = np.random.default_rng(0).integers(0, 256, (10, 32, 32, 3), np.uint8), np.arange(10) % 2
    data = tmp_path / "data.npz"
    np.savez(data, x_train=pixels, y_train=labels, x_test=pixels[:4], y_test=labels[:4])
    monkeypatch.setitem(published.PUBLISHED, "vgg16", {0.05: (), 0.1: ("93.64", "46.2%", "87.45%")})
    monkeypatch.setitem(published.PUBLISHED, "vgg19", {0.05: ()})
    tiny = ["--width", "0.04", "--epochs", "1", "--retraining", "0", "--compensation-steps", "0"]
    published.main([str(data), str(data), str(tmp_path / "out"), *tiny])

    vgg16, vgg19, study = (
        json.loads((tmp_path / f"out/{x}.json").read_text()) for x in ("vgg16", "vgg19", "settings")
    )
    assert (len(vgg16["rows"]), len(vgg19["rows"]), len(study["rows"])) == (6, 3, 8)
    for results in (vgg16, vgg19, study):
        whole = sum(results["baseline"]["widths"])
        assert all(sum(row["widths"]) == int(row["budget"] * whole) for row in results["rows"])
    assert {row["settings"]["step"] for row in study["rows"]} == {0.05, 0.1, 0.2}
    assert "| 10%, published | 93.64 |" in (tmp_path / "out/vgg16.md").read_text()
