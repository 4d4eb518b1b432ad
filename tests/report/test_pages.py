import copy
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import secateur
from secateur import wording
from secateur.methods import Adaptive, Slimming
from secateur.report import pages


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, text):
        self.texts += [" ".join(text.split())] if text.strip() else []

    def after(self, text, count):
        return self.texts[self.texts.index(text) + 1 :][:count]


def test_the_top_gives_before_and_after(result):
    page, report = Page(pages.pruning(result.report)), result.report
    after, (low, high) = (report["quality"]["accuracy"][key] for key in ("after", "after_interval"))
    assert page.after("Accuracy", 4)[1:] == [
        f"{after:.2f}%",
        f"({low:.2f}–{high:.2f})",
        "was 100.00% (98.74–100.00)",
    ]
    assert report["macs"]["before"] == 36 * 16 * 27 + 16 * 16 * 144 + 256 * 3
    assert page.after("MACs", 3)[1:] == [wording.count(report["macs"]["after"]), "was 53.2K"]
    assert report["parameters"]["after"] == sum(x.numel() for x in result.model.parameters())
    assert sum(stage["macs"]["after"] for stage in report["stages"]) == report["macs"]["after"]
    assert [x["after"] for x in report["layers"]] == [len(result.model[n].weight) for n in (0, 2, 5)]


@pytest.mark.parametrize(("interval", "is_bold"), [([0.98, 1.2], False), ([1.01, 1.2], True)])
def test_a_speedup_is_bold_only_if_its_interval_excludes_one(result, interval, is_bold):
    report = copy.deepcopy(result.report)
    report["latency"]["after"] |= {"speedup": 1.1, "speedup_interval": interval}
    assert ("<b>1.10× as fast" in pages.pruning(report)) == is_bold


def test_the_page_names_the_processor_and_has_no_blank_rows(result):
    html = pages.pruning(result.report)
    assert torch.cpu.get_capabilities()["cpu_name"] in html
    assert not re.search(r"<td[^>]*>(\[\])?</td></tr>|<tr><td></td>", html)


@pytest.mark.parametrize(
    ("text", "short"),
    [
        ("/home/someone/patients", "patients"),
        ("/home/someone/patients/", "patients/"),
        ("--data=/home/some one/x.csv", "--data=x.csv"),
        ("/home/someone/net.py:Net", "net.py:Net"),
        ("../../someone/patients", "patients"),
        ("--data=~/someone/patients", "--data=patients"),
        ("hf:/models/vit", "hf:vit"),
        (r"C:\Users\someone\images", "images"),
        ("hf:microsoft/resnet-50", "hf:microsoft/resnet-50"),
    ],
)
def test_an_absolute_path_keeps_only_its_name(text, short):
    assert wording.without_folders(text) == short


def test_the_saved_page_is_drawn_from_the_saved_json(result, tmp_path):
    result.save(tmp_path / "out")
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert report["file_bytes"]["after"] == (tmp_path / "out/weights.safetensors").stat().st_size
    assert Page((tmp_path / "out/report.html").read_text()).texts == Page(pages.pruning(report)).texts


def test_names_stay_text(result, odd):
    page = Page(pages.pruning(result.report))
    assert not page.tags & {"u", "script", "link"}
    assert page.texts.count(f"layer0{odd}") == 3  # the widths, the stages and the chart's key
    assert page.after("Frozen channels", 6)[-1] == f"layer5{odd}"
    assert re.fullmatch(rf"class\d{re.escape(odd)}", page.after("Classes that lost most", 6)[-1])
    assert dict(page.attributes)["alt"].endswith(f"{odd}.png")
    assert f"model{odd}" in repr(result)
    assert "u" not in Page(result._repr_html_()).tags


def test_a_file_name_that_is_not_unicode_is_escaped(result):
    report = copy.deepcopy(result.report)
    report["changed"][0]["name"] = os.fsdecode(b"caf\xe9\x1b.png")
    html, as_json = (
        pages.files(report, pages.pruning)[f"report.{kind}"].encode() for kind in ("html", "json")
    )
    assert rb"caf\udce9\x1b.png" in html
    assert json.loads(as_json)["changed"] == report["changed"]


def test_a_speedup_and_its_removed_blocks(result, odd):
    report = copy.deepcopy(result.report)
    report["budget"] = {"kind": "speedup", "amount": 1.5, "is_share": False, "tries": [{"speedup": 1.52}]}
    report["removed_blocks"], report["layers"][1]["after"] = [f"layer2{odd}"], 0
    page = Page(pages.pruning(report))
    assert page.texts[0].endswith("to run 1.5× as fast")
    assert any(f"Removed whole: layer2{odd}" in text for text in page.texts)
    assert page.after("Tries", 2) == ["Speedup", "1.52"]


@pytest.mark.parametrize(
    ("method", "story"),
    [
        (Adaptive(step=0.5, compensation_steps=1), {"Steps tried", "Accepted", "Rejected", "Training"}),
        (Slimming(sparse_epochs=1, rounds=1), {"Batch-norm scales", "Rounds", "Training"}),
    ],
)
def test_each_method_tells_its_own_story(method, story, brief_timing):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(32, 2))
    images, runtime = torch.randn(100, 3, 4, 4), secateur.Runtime("torch")
    with torch.no_grad():
        model[-1].bias -= model.eval()(images).mean(0)
        data = images, model(images).argmax(1)
    result = secateur.prune(model, data, keep_macs=0.5, method=method, epochs=1, runtime=runtime)
    assert story <= set(Page(pages.pruning(result.report)).texts)


MEASURE = """<script>onload = () => {
  const rows = [...document.querySelectorAll(".widths div")], page = document.documentElement;
  document.body.textContent = JSON.stringify({
    fetched: performance.getEntriesByType("resource").length,
    pictures: [...document.images].filter(image => image.naturalWidth).length,
    injected: !!document.getElementById("odd"),
    overflow: page.scrollWidth - page.clientWidth,
    rows: rows.length,
    wrapped: rows.filter(row => row.offsetHeight > 25).length,
    columns: new Set(rows.map(row => row.offsetLeft)).size,
  });
}</script>"""


def test_a_deep_network_fits_a_browser_offline(result, tmp_path):
    if not (browser := next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)):
        pytest.skip("Chromium is not on the PATH")
    names = [f"features.denseblock{n // 24}.denselayer{n % 24}.conv1" for n in range(120)]
    layers = [{"name": name, "before": 2048, "after": 1024, "prunable": True, "rank": None} for name in names]
    (file := tmp_path / "report.html").write_text(pages.pruning(result.report | {"layers": layers}) + MEASURE)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    flags += "--disable-component-update --disable-sync --window-size=1200,800 --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [
        browser,
        *flags.split(),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path}",
    ]
    dom = subprocess.run([*command, file.as_uri()], capture_output=True, text=True, timeout=120).stdout
    assert json.loads(Page(dom).texts[-1]) == {
        "fetched": 0,
        "pictures": 8,
        "injected": False,
        "overflow": 0,
        "rows": 120,
        "wrapped": 0,
        "columns": 3,
    }
