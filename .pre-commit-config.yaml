# These hooks stop a commit that `make format` would change. `make lint` runs them on every file.
#
# They use the tools that the Makefile uses, so they download nothing: clang-format from the PATH, and ruff
# from .venv, or from the environment that PYTHON names.
repos:
  - repo: local
    hooks:
      - id: clang-format
        name: clang-format (`make format` fixes it)
        language: system
        entry: clang-format --dry-run --Werror
        files: \.(h|cpp)$
      - id: ruff-format
        name: ruff format (`make format` fixes it)
        language: system
        entry: sh -c 'exec "${PYTHON:-.venv/bin/python}" -m ruff format --check --force-exclude "$@"' --
        files: \.(py|pyi|md)$
        require_serial: true
      - id: ruff-check
        name: ruff check (`make format` fixes some of it)
        language: system
        entry: sh -c 'exec "${PYTHON:-.venv/bin/python}" -m ruff check --force-exclude "$@"' --
        files: \.pyi?$|^pyproject\.toml$
        require_serial: true
