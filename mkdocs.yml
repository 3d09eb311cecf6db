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
  - Learning:
      - Getting started: index.md
      - Tutorial: tutorial.md
      - Writing a sampler: samplers.md
      - Research recipes: research.md
      - Why is it slow?: slow.md
  - Features:
      - Calls: calls.md
      - SMC: smc.md
      - Grammars: grammars.md
      - Schemas: schemas.md
      - Images and soft prompts: images.md
      - Adapters and training: training.md
      - Servers: servers.md
      - With genlm-control: control.md
      - Vocabularies and tries: vocabulary.md
  - Backends:
      - vLLM: deployment.md
      - Transformers and MLX: in-process.md
      - llama.cpp: llama-cpp.md
  - Reference:
      - API: api.md
      - The contract: contract.md
      - Limits: limits.md
      - Performance: performance.md
      - What has been run: tested.md
      - Moving from the PyPI package: migrating.md
  - Contributors:
      - How it works: how-it-works.md
      - Contributing: contributing.md
      - vLLM's internals: vllm-internals.md
