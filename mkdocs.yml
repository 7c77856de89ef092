site_name: sortlens
site_dir: site
# The site opens from a folder, with no server and no network.
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false # it would come from a CDN
  navigation_depth: 2
extra_css: [site.css]
hooks: [docs/site.py]
exclude_docs: |
  site.py
validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search # docs/search/main.js replaces its script
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            docstring_options: { warn_missing_types: false, returns_multiple_items: false }
            filters: ["!^_"]
            inherited_members: true
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Overview: index.md
  - Start here:
      - explore.md
      - concepts.md
  - How to:
      - hooks.md
      - interventions.md
      - attention.md
      - failures.md
      - explaining.md
      - probes.md
      - testbed.md
      - figures.md
      - language-models.md
      - tasks.md
      - variants.md
      - training.md
  - Results:
      - models.md
      - mechanism.md
      - reproduction.md
      - performance.md
  - Reference:
      - reference/tasks.md
      - reference/models.md
      - reference/scores.md
      - reference/interventions.md
      - reference/attention.md
      - reference/probes.md
      - reference/geometry.md
      - reference/figures.md
      - reference/training.md
      - reference/reports.md
      - formats.md
      - code.md
      - CHANGELOG.md
