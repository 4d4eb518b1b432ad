import json

import numpy as np
import published


def test_the_published_experiment_runs_at_a_tiny_size_and_resumes(tmp_path, monkeypatch):
    labels = np.arange(140) % 2
    pixels = np.random.default_rng(0).integers(0, 100, (140, 32, 32, 3), np.uint8)
    pixels[labels == 1] += 150
    data, out = tmp_path / "data.npz", tmp_path / "out"
    np.savez(data, x_train=pixels[:120], y_train=labels[:120], x_test=pixels[120:], y_test=labels[120:])
    monkeypatch.setitem(published.RATES, "vgg19", (0.05, 0.1))
    command = ["vgg19", str(data), str(out), "--width", "0.04", "--retraining", "0", "--long-training", "1"]
    command += ["--epochs", "12", "--batch-size", "32", "--validation", "12"]
    published.main(command)

    table = (out / "vgg19-rates.md").read_text()
    for method in ("adaptive", "l1", "fpgm", "auto"):
        found = json.loads((out / f"vgg19-width-0.04/rates-{method}.json").read_text())
        assert found["baseline"]["accuracy"] == 100
        for rate, row in zip((0.05, 0.1), found["rows"], strict=True):
            assert sum(row["widths"]) <= (1 - rate) * sum(found["baseline"]["widths"])
            assert f"| `{method}` {rate:.0%} | {row['accuracy']:.2f}" in table
    monkeypatch.setattr("secateur.compare", None, raising=False)
    published.main(command)
    assert (out / "vgg19-rates.md").read_text() == table
