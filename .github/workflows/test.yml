# Runs what .ci/run does, with the tests on each supported version of Kubernetes.
name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  lint-and-browser:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - run: make lint
      # The runner's image has Chromium.
      - run: make test-browser

  test:
    name: Kubernetes ${{ matrix.kubernetes }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    continue-on-error: ${{ matrix.untested == true }}
    strategy:
      fail-fast: false
      matrix:
        kubernetes: ["1.31", "1.32", "1.33", "1.34"]
        # Nobody has run these yet, so their failures block nothing. See docs/contributing.md.
        include:
          - kubernetes: "1.35"
            untested: true
          - kubernetes: "1.36"
            untested: true
    env:
      EVERYNODE_KUBERNETES_VERSION: ${{ matrix.kubernetes }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - name: Keep the downloaded programs
        uses: actions/cache@v4
        with:
          path: ~/.cache/everynode
          key: programs-${{ matrix.kubernetes }}-${{ hashFiles('src/everynode/sandbox/programs.py', 'tests/support/*.py') }}
      - run: make test test-extra
