"""The command that puts the benchmarks' output into the pages."""

from publish import ROOT, TABLE, publish


def test_only_marked_tables_and_known_plots_change(tmp_path):
    page = "Text\n\n<!-- speed -->\n{}<!-- end -->\n\n| own |\n\n<!-- size -->\n| kept |\n<!-- end -->\n"
    for folder in ("docs", "out"):
        (tmp_path / folder).mkdir()
    files = {"README.md": page.format("| old |\n"), "docs/page.md": page.format(""), "docs/plot.svg": "old"}
    files |= {"out/speed.md": "| \\1 new |\n", "out/plot.svg": "new", "out/other.svg": "unused"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)

    assert publish(tmp_path / "out", tmp_path) == ["size.md"]

    for name in ("README.md", "docs/page.md"):
        assert (tmp_path / name).read_text() == page.format("| \\1 new |\n")
    assert {x.name: x.read_text() for x in tmp_path.glob("docs/*.svg")} == {"plot.svg": "new"}


def test_a_table_that_two_pages_show_is_the_same_in_both():
    pages = (ROOT / "README.md", *ROOT.glob("docs/*.md"))
    tables = {(name, text) for page in pages for _, name, text in TABLE.findall(page.read_text())}
    assert 0 < len(tables) == len(dict(tables))
