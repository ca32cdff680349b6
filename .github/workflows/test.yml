name: test
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
env:
  CONSTRAINTS: .ci/constraints.txt
jobs:
  make:
    name: ${{ matrix.targets }} (Python ${{ matrix.python }})
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", targets: test }
          - { python: "3.13", targets: versions }
          - { python: "3.14", targets: versions }
          - { python: "3.12", targets: integration }
          - { python: "3.12", targets: compilers }
          - { python: "3.12", targets: tutorial }
          - { python: "3.12", targets: accuracy }
          - { python: "3.12", targets: .venv/.test lint docs }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - if: matrix.targets == 'compilers'  # libtpu's compiler is only ever run under `unshare --net`.
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make ${{ matrix.targets }}
  wheel:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: .ci/wheel
