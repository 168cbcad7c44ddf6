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
  - Everyday use: everyday.md
  - Groups: groups.md
  - The core functions: guide.md
  - Learning: learning.md
  - Scaling up: scaling.md
  - Inside larger programs: embedding.md
  - Coming from scikit-learn or lme4: coming-from.md
  - The model: model.md
  - Precision and troubleshooting: precision.md
  - Saved results: files.md
  - Benchmarks: benchmarks.md
  - Architecture: architecture.md
  - API reference: api.md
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
