site_name: ka
site_description: Differentiable workgroup kernels in plain Python
site_dir: build/site
use_directory_urls: false  # so that the site can be read without a server
strict: true
hooks: [docs/site/layout.py]
watch: [README.md]

theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 2
extra_css: [docs/site/style.css]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight:
      noclasses: true
  - toc:
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., backends]
          options:
            extensions: [docs/site/reference.py]
            docstring_options: {warn_missing_types: false, returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            filters: ["!^_"]
            inherited_members: true
            members_order: alphabetical
            group_by_category: false
            merge_init_into_class: true
            preload_modules: [ndrange]
            show_attribute_values: false
            show_bases: false
            show_labels: false
            show_root_toc_entry: false
            show_source: false

nav:
  - README.md
  - docs/quickstart.md
  - Tutorials:
      - docs/tutorials/stencil.md
      - docs/tutorials/tiles.md
      - docs/tutorials/gradient-test.md
      - docs/tutorials/inverse-problem.md
      - docs/tutorials/particles.md
      - docs/tutorials/torch-layer.md
  - Writing kernels:
      - docs/language.md
      - docs/small-arrays.md
      - docs/math.md
      - docs/precision.md
      - docs/launching.md
      - docs/debugging.md
      - docs/testing.md
      - docs/porting.md
  - Derivatives and programs:
      - docs/differentiation.md
      - docs/programs.md
      - docs/solvers.md
      - docs/arrays.md
      - docs/jit.md
  - Devices and speed:
      - docs/performance.md
      - docs/profiling.md
      - docs/cpu.md
      - docs/gpu.md
      - docs/streams.md
      - docs/cache.md
  - Other libraries:
      - docs/interop.md
      - docs/frameworks.md
      - docs/mpi.md
  - Reference:
      - docs/reference.md
      - docs/api/ka.md
      - docs/api/ad.md
      - docs/api/array.md
      - docs/api/testing.md
      - docs/api/bridges.md
      - docs/api/ndrange.md
  - Internals:
      - docs/architecture.md
      - docs/backends.md
      - docs/contributing.md
      - benchmarks/README.md
