# Copy to .github/workflows/ in a repository that has repros/ and matrix.yaml (`repromatrix init`),
# and set the repository variable REPROMATRIX_SOURCE to where you install it from: git+https://...
name: torch upgrade check

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  verify:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        torch: [latest, nightly]
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install repromatrix
        run: pip install "$SOURCE"
        env:
          SOURCE: ${{ vars.REPROMATRIX_SOURCE }}
      - name: Check that no bug is back or new
        run: repromatrix verify --torch "$TORCH" --junit junit.xml --disk-budget 12G
        env:
          TORCH: ${{ matrix.torch }}
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: results-${{ matrix.torch }}
          include-hidden-files: true
          path: |
            results
            junit.xml
