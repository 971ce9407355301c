site_name: lightning_sampling
site_description: A LightningDataModule that mixes, samples, shards and exactly resumes several datasets.

nav:
  - index.md
  - recipes.md
  - options.md
  - sources.md
  - mixing.md
  - evaluation.md
  - language-models.md
  - large-data.md
  - resume.md
  - integrations.md
  - benchmarks.md
  - architecture.md
  - api.md

theme:
  name: material
  # The site loads nothing from another host.
  font: false
  features: [content.code.copy, navigation.footer, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
