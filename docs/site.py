"""MkDocs hooks that put the README and the examples into the site, where their links then lead."""

from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]


def on_files(files, config):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    files.append(File.generated(config, "index.md", content=readme.replace("](docs/", "](")))
    for path in [ROOT / "CITATION.cff", ROOT / "CHANGELOG.md", *ROOT.glob("examples/*.*")]:
        files.append(File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=path))
    return files


def on_page_markdown(markdown, **_):
    return markdown.replace("../examples/", "examples/")
