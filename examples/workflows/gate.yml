name: vllmbench

on: pull_request

permissions:
  contents: read
  pull-requests: write # only for `comment`

concurrency:
  group: vllmbench-${{ github.ref }}
  cancel-in-progress: true

jobs:
  gate:
    # A fork's code must not run on your own machine. Also require approval for outside contributors' runs.
    if: github.event.pull_request.head.repo.full_name == github.repository
    runs-on: [self-hosted, linux]
    timeout-minutes: 180
    strategy:
      fail-fast: false
      max-parallel: 1 # jobs of other runs wait for the GPU's lock
      matrix:
        preset: [qwen3-8b]
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0 # the baselines come from the base branch
          persist-credentials: false
      - uses: ./.github/actions/vllmbench
        with:
          preset: ${{ matrix.preset }}
          install: ${{ vars.VLLMBENCH_INSTALL }}
          comment: true
