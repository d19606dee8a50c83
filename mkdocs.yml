site_name: logitkit
theme:
  name: material
  font: false
nav:
  - From logits to answers: index.md
  - Semantics: semantics.md
  - Sampling: sampling.md
  - Generation: generation.md
  - Training language models: training.md
  - Transformers: transformers.md
  - Classifiers: classifiers.md
  - Attention, segmentation and routers: recipes.md
  - From PyTorch: pytorch.md
  - From JAX: jax.md
  - From SciPy: scipy.md
  - Backends: backends.md
  - GPUs: gpu.md
  - Split arrays: distributed.md
  - Validation: validation.md
  - Plots: plots.md
  - Accuracy: accuracy.md
  - Performance: performance.md
  - Architecture: architecture.md
  - API reference: reference.md
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_source: false
            show_root_heading: true
            members_order: __all__
