# Copy to .github/workflows/, and set the repository variable REPROMATRIX_SOURCE to where you install it from:
# git+https://... A job fails if it finds a failure that matches no known bug. Its artifact holds the reports.
name: hunt on the torch nightly

on:
  schedule:
    - cron: "41 13 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  hunt:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2]
    steps:
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install repromatrix
        run: pip install "$SOURCE"
        env:
          SOURCE: ${{ vars.REPROMATRIX_SOURCE }}
      - name: Hunt among programs that no earlier run has tried
        run: repromatrix hunt --torch nightly --budget 1800 --seed "$GITHUB_RUN_NUMBER" --shard "$SHARD/2"
        env:
          SHARD: ${{ matrix.shard }}
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: findings-${{ matrix.shard }}
          include-hidden-files: true
          path: results
