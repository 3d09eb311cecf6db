site_name: genlm.backend
site_description: Exact next-token distributions from language models, for samplers.
theme:
  name: material
  font: false
  features: [content.code.copy]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.snippets:
      check_paths: true
exclude_docs: |
  results/*.md
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Getting started: index.md
  - Writing a sampler: samplers.md
  - Grammars: grammars.md
  - Which call to use: calls.md
  - Analysis, evaluation and models of your own: research.md
  - The contract: contract.md
  - Sharing a model: sharing.md
  - Deploying on vLLM: deployment.md
  - Transformers and MLX: in-process.md
  - llama.cpp: llama-cpp.md
  - Vocabularies and tries: vocabulary.md
  - Moving from the PyPI package: migrating.md
  - How it works: how-it-works.md
  - Performance: performance.md
  - API reference: api.md
  - Contributing: contributing.md
