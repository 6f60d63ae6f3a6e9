name: vllmbench nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: vllmbench-nightly

jobs:
  nightly:
    runs-on: [self-hosted, linux]
    timeout-minutes: 360
    strategy:
      fail-fast: false
      max-parallel: 1
      matrix:
        preset: [qwen3-8b, qwen3-32b-tp2]
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - name: Keep the history outside the checkout
        run: |
          mkdir -p .vllmbench ~/.local/state/vllmbench
          touch ~/.local/state/vllmbench/history.jsonl
          ln -sf ~/.local/state/vllmbench/history.jsonl .vllmbench/history.jsonl
      - uses: ./.github/actions/vllmbench
        with:
          preset: ${{ matrix.preset }}
          install: ${{ vars.VLLMBENCH_INSTALL }}
          strict: true
          # For a preset with an image, this follows vLLM's nightly builds:
          # set: |
          #   launch.image=vllm/vllm-openai:nightly
          #   launch.pull=always
