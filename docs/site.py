"""MkDocs hooks: the README and the examples go into the site, and its search needs no server."""

from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]


def on_files(files, config):
    for name, page in {"README.md": "index.md", "CHANGELOG.md": "CHANGELOG.md"}.items():
        text = (ROOT / name).read_text(encoding="utf-8")
        files.append(File.generated(config, page, content=text.replace("](docs/", "](")))
    for path in [ROOT / "CITATION.cff", *ROOT.glob("examples/*.*")]:
        files.append(File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=path))
    return files


def on_page_markdown(markdown, **_):
    return markdown.replace("../examples/", "examples/")


def on_post_build(config):
    """A page in a folder may load a script, but not JSON."""
    index = Path(config.site_dir, "search", "search_index.json")
    script = f"const searchIndex = {index.read_text(encoding='utf-8')};"
    index.with_suffix(".js").write_text(script, encoding="utf-8")
