site_name: jaxblr
docs_dir: ../docs
site_dir: ../build/docs
use_directory_urls: false
strict: true
theme: readthedocs
exclude_docs: examples/
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Start: index.md
  - Arrays:
      - The core functions: guide.md
      - Batches and large data: scaling.md
      - Learning the noise and the prior: learning.md
      - Inside larger programs: embedding.md
      - Regressions through time: time.md
  - Tables:
      - Tables and formulas: tables.md
      - Groups, smooths and noise: mixed.md
      - With and from other libraries: coming-from.md
  - Reference:
      - Installing, JAX and limits: reference.md
      - Precision and troubleshooting: precision.md
      - The model: model.md
      - Saved results: files.md
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md
      - API: api.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [..]
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            filters: ["!^_", "!^tree_"]
