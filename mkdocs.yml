site_name: Flashover
site_description: Measures how easily a PyTorch model is fooled or copied.
use_directory_urls: false  # so that the site opens from a folder, with no server
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - literate-nav  # reads a folder or a pattern in `nav`
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_source: false
            show_root_heading: true
            show_root_full_path: false
            separate_signature: true
            line_length: 80
            members: false
            merge_init_into_class: true
nav:
  - Home: index.md
  - concepts.md
  - audit.md
  - migrating.md
  - Walk-throughs: [guides/paper.md, guides/ci.md, guides/harden.md, guides/api.md]
  - How to:
      - attacks.md
      - threats.md
      - goals.md
      - defences.md
      - black-boxes.md
      - reports.md
      - your-model.md
      - lightning.md
      - devices.md
      - extraction.md
      - advexgan.md
      - speech.md
  - Results: results/
  - Reference: reference/
  - Project: [formats.md, extending.md, architecture.md, credits.md, "*.md"]
