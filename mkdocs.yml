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
  - Home: index.md
  - Quick start: quickstart.md
  - Providers: providers.md
  - Model settings: settings.md
  - Models and reasoning: models.md
  - Images and documents: files.md
  - Azure, Bedrock and Vertex: clouds.md
  - Local model: local-model.md
  - Patterns:
      - patterns/index.md
      - complete: patterns/complete.md
      - structured: patterns/structured.md
      - consensus: patterns/consensus.md
      - cascade: patterns/cascade.md
      - best_of: patterns/best-of.md
      - refine_loop: patterns/refine-loop.md
      - react_loop: patterns/react-loop.md
      - map_reduce: patterns/map-reduce.md
      - batch: patterns/batch.md
      - map_rows: patterns/map-rows.md
      - pipe: patterns/pipe.md
      - workflow: patterns/workflow.md
      - embed: patterns/embed.md
  - Answer keys: answer-keys.md
  - Labelling a table: labelling.md
  - Paying for fewer rows: fewer-rows.md
  - Matching tables: matching.md
  - The command: command.md
  - Budgets: budgets.md
  - Daily and monthly caps: ledger.md
  - Capping any program: gateway.md
  - Existing apps: sdks.md
  - Planning a job: planning.md
  - Prompt caching: caching.md
  - Vendor batches: vendor-batches.md
  - Resume: resume.md
  - Streaming: streaming.md
  - Assistants: assistants.md
  - Approvals and guards: approvals.md
  - Agents: agents.md
  - Tracing: tracing.md
  - Scaling: scaling.md
  - Testing: testing.md
  - Benchmarks: benchmarks.md
  - API:
      - api/index.md
      - api/core.md
      - api/answers.md
      - api/planning.md
      - api/agents.md
      - api/integrations.md
      - api/testing.md
  - Architecture:
      - architecture.md
      - adr/one-call-path.md
      - adr/request.md
      - adr/reservations.md
      - adr/providers.md
      - adr/streams.md
      - adr/journal.md
      - adr/sync.md
      - adr/dependencies.md
