# The same tools and releases as CI, from the .venv that make creates.
repos:
  - repo: local
    hooks:
      - id: checkstyle
        name: ruff and mypy
        entry: make checkstyle
        language: system
        types: [python]
        pass_filenames: false
