site_name: autodiff-tape
site_description: Exact, compiled derivatives of NumPy and SciPy code as it is written
theme: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
nav:
  - Tutorial: index.md
  - Coming from another library: coming-from.md
  - Derivatives:
      - transforms.md
      - parameters.md
      - tape.md
      - jit.md
      - effects.md
      - export.md
      - sparse.md
      - taylor.md
      - checkpoints.md
      - control-flow.md
      - rules.md
  - Checking gradients:
      - checker.md
      - cli.md
  - Graphs and clusters:
      - graphs.md
      - sympy.md
      - parallel.md
  - What works:
      - conventions.md
      - capture.md
      - numpy.md
      - scipy.md
      - solvers.md
      - ops.md
      - limits.md
  - api.md
  - Speed:
      - performance.md
      - derivative-speed.md
      - op-speed.md
      - interface-speed.md
  - Internals:
      - architecture.md
      - tracer.md
      - compiler.md
      - native.md
      - graph-format.md
