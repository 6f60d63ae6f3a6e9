name: vllmbench

on:
  pull_request:
    types: [opened, synchronize, reopened, labeled, unlabeled] # the label accept-baseline changes the verdict
  merge_group:

permissions:
  contents: read

concurrency:
  group: vllmbench-${{ github.ref }}
  # The run of any other label waits its turn. It is not skipped, since a skipped check counts as passed.
  cancel-in-progress: ${{ !github.event.label || github.event.label.name == 'accept-baseline' }}

jobs:
  changes:
    runs-on: ubuntu-latest
    outputs:
      relevant: ${{ steps.changes.outputs.relevant }}
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: ./.github/actions/vllmbench
        id: changes
        with:
          mode: changes

  gate:
    needs: changes
    # A fork's code must not run on your own machine. Also require approval for outside contributors' runs.
    if: >-
      needs.changes.outputs.relevant == 'true' &&
      (github.event_name == 'merge_group' || github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: [self-hosted, linux]
    timeout-minutes: 180
    permissions:
      contents: read
      pull-requests: write # for `comment`; to read the labels, `read` is enough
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

  # Make this the required check. The checks of a skipped matrix never report.
  verdict:
    needs: [changes, gate]
    if: always()
    runs-on: ubuntu-latest
    steps:
      - env:
          RELEVANT: ${{ needs.changes.outputs.relevant }}
          GATE: ${{ needs.gate.result }}
        run: |
          if [ "$RELEVANT" = false ] || [ "$GATE" = success ]; then
            exit 0
          elif [ "$RELEVANT" = true ] && [ "$GATE" = skipped ]; then
            echo "::error::a fork is not measured; a maintainer can push it to a branch of this repository"
          fi
          exit 1
