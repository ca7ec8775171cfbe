site_name: aiocontainer
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: readthedocs
  highlightjs: false
nav:
  - Home: index.md
  - Guides:
      - Restoring models: restoring.md
      - Saving checkpoints: saving.md
      - Feeding a data loader: datasets.md
      - Many ranks: distributed.md
      - The command line: cli.md
      - Coming from other tools: migrating.md
  - Formats:
      - All formats: formats.md
      - Archives: archives.md
      - TFRecord: tfrecord.md
      - Caffe2: caffe2.md
      - The keyed container: keyed.md
  - Reference:
      - Storage and credentials: storage.md
      - API: api.md
      - Architecture: architecture.md
      - Benchmarks: benchmarks.md
      - Guarantees and limits: guarantees.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 2
            show_root_heading: true
            show_source: false
            show_bases: false
            inherited_members: true
            merge_init_into_class: true
            filters: ["!^_"]
            docstring_options:
              warnings: false
