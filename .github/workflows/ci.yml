name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    container:
      image: debian:12
      # The tests of a full disk and a read-only folder need namespaces, and ThreadSanitizer fixed addresses.
      options: --security-opt seccomp=unconfined --security-opt apparmor=unconfined
    steps:
      # pre-commit needs a repository, and without git the checkout would only unpack an archive.
      - run: apt-get update -qq && apt-get install -y -qq --no-install-recommends git ca-certificates bzip2
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: bash .ci/run
