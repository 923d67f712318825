name: Advisories

# Separate from CI, because a new RustSec advisory can fail a commit that passed before.
on:
  schedule:
    - cron: "0 6 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  advisories:
    runs-on: ubuntu-latest
    container: rust:1.100-bookworm
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v6
      - run: cargo install --locked cargo-deny
      - run: cargo deny --locked check advisories
