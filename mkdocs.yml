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
  - Guides:
      - Getting started: index.md
      - SMC: smc.md
      - Writing a sampler: samplers.md
      - Grammars: grammars.md
      - Images and soft prompts: images.md
      - With genlm-control: control.md
      - Research recipes: research.md
      - Sharing a model: sharing.md
      - Why is it slow?: slow.md
  - Reference:
      - Calls: calls.md
      - The contract: contract.md
      - Schemas and grammars: schemas.md
      - Adapters and new weights: training.md
      - Servers: servers.md
      - vLLM: deployment.md
      - Transformers and MLX: in-process.md
      - llama.cpp: llama-cpp.md
      - Vocabularies and tries: vocabulary.md
      - Moving from the PyPI package: migrating.md
      - Performance: performance.md
      - What has been run: tested.md
      - API: api.md
  - Development:
      - How it works: how-it-works.md
      - vLLM's internals: vllm-internals.md
      - Contributing: contributing.md
