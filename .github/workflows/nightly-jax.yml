# Shows a private name that JAX has moved, before a release does.
name: nightly JAX
on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    env:
      # A repository variable, with the index that JAX's installation guide gives for nightly builds.
      NIGHTLY_INDEX: ${{ vars.JAX_NIGHTLY_INDEX }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.14"
      - run: make .venv/.test
      - run: .venv/bin/pip install --upgrade --pre jax jaxlib --index-url "${NIGHTLY_INDEX:?set the repository variable JAX_NIGHTLY_INDEX}"
      - run: .venv/bin/jaxplace doctor
      - run: make test
