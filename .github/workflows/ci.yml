name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  fast:
    runs-on: ubuntu-latest
    container: rust:1.100-bookworm
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run fast

  # Needs a Debian runner with root, Docker and the benchmark data, which is not in the repository.
  # The repository variable RETICENT_SHARED is the data's directory on that runner. Pull requests
  # do not run here, because their code would run as root.
  full:
    if: github.event_name == 'push' && vars.RETICENT_SHARED != ''
    needs: fast
    runs-on: self-hosted
    timeout-minutes: 90
    env:
      RETICENT_SHARED: ${{ vars.RETICENT_SHARED }}
    steps:
      - uses: actions/checkout@v6
      - run: .ci/run
