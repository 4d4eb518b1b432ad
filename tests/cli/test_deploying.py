"""The flags for what may change and for what ships."""

import shlex
import sys
from pathlib import Path


def test_the_folder_holds_the_file_that_a_timer_timed(secateur, trained, colours, tmp_path):
    (timer := tmp_path / "timer.py").write_text(
        "import sys\nprint(1 + (b'Quantize' not in open(sys.argv[-1], 'rb').read()))"
    )
    measure = shlex.join([sys.executable, str(timer), "--token=secret"])
    flags = [
        "--keep-macs",
        "40%",
        "--allow",
        "factors,resolution",
        "--precision",
        "int8",
        "--measure",
        measure,
    ]
    report = secateur("prune", trained, "--data", colours, *flags, "--out", "out", "--json").json
    assert (report["export"]["precision"], report["latency"]["after"]["speedup"]) == ("int8", 2)
    assert report["budget"]["allow"] == ["factors", "resolution"]
    assert not any(b"secret" in file.read_bytes() for file in Path("out").iterdir())
    scored = secateur("eval", "out/model.onnx", "--data", colours, "--json").json
    assert scored["accuracy"] == report["quality"]["accuracy"]["after"] > 90
    assert secateur("train", "out", "--data", colours, "--epochs", 1, "--out", "further").status == 0
    assert secateur("prune", "further", "--data", colours, "--keep-macs", 0.9, "--out", "again").status == 0
