site_name: keras_llm
theme: readthedocs
nav:
  - index.md
  - first-job.md
  - models.md
  - editing.md
  - interpretability.md
  - generation.md
  - vision.md
  - kv-cache.md
  - serving.md
  - clients.md
  - quantization.md
  - gguf.md
  - saving.md
  - sizing.md
  - training.md
  - preferences.md
  - evaluation.md
  - heads.md
  - accelerators.md
  - devices.md
  - platforms.md
  - export.md
  - performance.md
  - architecture.md
  - adding-a-family.md
  - api.md
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_unknown_params: false}
            docstring_section_style: list
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
