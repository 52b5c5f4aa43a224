# Read by Zensical. docs/make_site.py writes the docs_dir.
site_name: hookcore
site_description: Training hooks for PyTorch, PaddlePaddle and JAX, and for the trainers built on them
docs_dir: build/docs
site_dir: build/site
use_directory_urls: false
extra_css: [site.css]

validation:
  not_found: warn
  anchors: warn

theme:
  font: false # web fonts would be fetched from the network
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [core]
          options:
            allow_inspection: false # the source is only read, so no framework is needed
            docstring_section_style: list
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Quick starts:
      - PyTorch: quickstart.md
      - Your own loop: own-loop.md
      - Lightning: lightning.md
      - transformers and TRL: transformers.md
      - accelerate: accelerate.md
      - Keras: keras.md
      - Paddle: paddle.md
      - JAX: jax.md
  - How to:
      - training.md
      - checkpoints.md
      - fine-tuning.md
      - writing-a-hook.md
      - when-a-run-goes-wrong.md
      - distributed.md
      - data.md
      - custom-steps.md
      - config.md
      - logging.md
      - probes.md
      - watching.md
      - report.md
      - profiling.md
      - from-lightning-and-transformers.md
      - migration.md
  - Reference:
      - hooks.md
      - hook-reference.md
      - training-reference.md
      - checkpoint-reference.md
      - checkpoint-format.md
      - fine-tuning-reference.md
      - distributed-reference.md
      - logging-reference.md
      - backends.md
      - jax-reference.md
      - lightning-and-transformers.md
      - paddle-reference.md
      - CHANGELOG.md
  - API:
      - api.md
      - api/hookcore.md
      - api/hookcore.hooks.md
      - api/hookcore.schedules.md
      - api/hookcore.checks.md
      - api/hookcore.tools.md
      - api/hookcore.backends.torch.md
      - api/hookcore.backends.torch.lightning.md
      - api/hookcore.backends.torch.transformers.md
      - api/hookcore.backends.paddle.md
      - api/hookcore.backends.jax.md
      - api/hookcore.backends.keras.md
      - api/hookcore.conformance.md
      - api/hookcore.hosts.md
  - How it works:
      - architecture.md
      - conformance.md
      - performance.md
      - CONTRIBUTING.md
