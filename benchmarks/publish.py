"""Put the benchmarks' tables and plots into the README and the manual.

python benchmarks/publish.py OUT

A page keeps a table between `<!-- NAME -->` and `<!-- end -->`, and OUT/NAME.md replaces it. A plot
docs/NAME.svg is replaced by OUT/NAME.svg. What OUT lacks stays as it is, and is listed.
"""

import argparse
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
TABLE = re.compile(r"^(<!-- (?!end )([\w-]+) -->\n)(.*?)(?=^<!-- end -->)", re.M | re.S)


def publish(results, root=ROOT):
    """The files that were wanted and not found."""
    missing = set()

    def fresh(name, old):
        if not (results / name).exists():
            missing.add(name)
            return old
        return (results / name).read_text()

    for page in (root / "README.md", *root.glob("docs/*.md")):
        page.write_text(TABLE.sub(lambda x: x[1] + fresh(f"{x[2]}.md", x[3]), page.read_text()))
    for plot in root.glob("docs/*.svg"):
        plot.write_text(fresh(plot.name, plot.read_text()))
    return sorted(missing)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    if missing := publish(parser.parse_args().out):
        print("left as they were:", *missing)


if __name__ == "__main__":
    main()
