site_name: autodiff-tape
site_description: Exact, compiled derivatives of NumPy and SciPy code as it is written
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Tutorial: index.md
  - recipes.md
  - errors.md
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
  - performance.md
  - For maintainers:
      - internals/architecture.md
      - internals/tracer.md
      - internals/compiler.md
      - internals/native.md
      - internals/graph-format.md
