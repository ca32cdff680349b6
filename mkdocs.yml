# `make docs` fills docs_dir, and builds the site.
site_name: jaxplace
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false

theme:
  name: material
  font: false  # The site asks nothing of the network.
  features: [content.code.copy, navigation.sections]

validation:
  omitted_files: warn
  unrecognized_links: warn
  absolute_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            filters: ["!^_"]

nav:
  - Overview: README.md
  - docs/install.md
  - Tutorial: examples/finetune/README.md
  - Before you rent:
      - docs/fit.md
      - docs/data.md
      - docs/programs.md
      - docs/fixes.md
      - docs/time.md
      - docs/cheapest.md
  - Can I trust it?:
      - docs/accuracy.md
      - docs/dry-runs.md
      - docs/memory.md
  - Find waste:
      - docs/reports.md
      - docs/ci.md
      - docs/lint.md
  - The library:
      - docs/workers.md
      - docs/arrays.md
      - docs/checks.md
      - docs/api.md
  - Reference:
      - docs/commands.md
      - docs/hardware.md
      - docs/findings.md
      - docs/formats.md
      - docs/benchmarks.md
  - Project:
      - CHANGELOG.md
      - CONTRIBUTING.md
      - docs/architecture.md
