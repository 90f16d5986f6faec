site_name: executionkit
site_description: Composable LLM call patterns with budgets that hold.

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.indexes]
  palette:
    - media: "(prefers-color-scheme: light)"
      primary: blue grey
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: blue grey

extra_css: [extra.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            members_order: source
            docstring_section_style: list
            filters: ["!^_"]

nav:
  - Start:
      - index.md
      - first-table.md
      - first-cap.md
      - basics.md
  - Tables:
      - labelling.md
      - fewer-rows.md
      - matching.md
      - planning.md
      - command.md
  - Patterns:
      - patterns/index.md
      - patterns/structured.md
      - patterns/consensus.md
      - patterns/cascade.md
      - patterns/judging.md
      - patterns/map-reduce.md
      - patterns/batch.md
      - patterns/chains.md
      - patterns/embed.md
      - streaming.md
      - testing.md
  - Budgets:
      - budgets.md
      - ledger.md
      - gateway.md
      - sdks.md
      - resume.md
      - discounts.md
      - scaling.md
  - Assistants:
      - tools.md
      - assistants.md
      - long-conversations.md
      - approvals.md
      - agents.md
  - Reference:
      - providers.md
      - files.md
      - tracing.md
      - benchmarks.md
      - architecture.md
      - API:
          - api/index.md
          - api/kit.md
          - api/engine.md
          - api/providers.md
          - api/tools.md
          - api/values.md
          - api/errors.md
          - api/answers.md
          - api/planning.md
          - api/agents.md
          - api/integrations.md
          - api/testing.md
