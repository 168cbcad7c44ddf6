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
  - Which function for which job: choosing.md
  - Tutorials:
      - From a table to a forecast: tutorial.md
      - The core functions: guide.md
  - How-to guides:
      - Tables and formulas: tables.md
      - Groups and mixed models: groups.md
      - Correlated, unequal or heavy-tailed noise: noise.md
      - The estimator and plots: everyday.md
      - Learning the noise and the prior: learning.md
      - Smooths and structured priors: priors.md
      - Many outputs, candidates or features: shared.md
      - Regressions through time: time.md
      - Scaling up: scaling.md
      - Inside larger programs: embedding.md
      - Coming from another library: coming-from.md
  - Reference:
      - The model: model.md
      - Precision and troubleshooting: precision.md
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
