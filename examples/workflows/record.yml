name: vllmbench record

on:
  workflow_dispatch:
    inputs:
      preset:
        description: The preset to record
        required: true
      boots:
        description: How many boots
        default: "5"

permissions:
  contents: read

concurrency: vllmbench-record-${{ inputs.preset }}

jobs:
  record:
    runs-on: [self-hosted, linux]
    timeout-minutes: 720
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/vllmbench
        with:
          mode: record
          preset: ${{ inputs.preset }}
          boots: ${{ inputs.boots }}
          install: ${{ vars.VLLMBENCH_INSTALL }}
      - uses: actions/upload-artifact@v6
        with:
          name: baselines
          path: baselines

  # On a hosted runner, so that the GPU machine never holds a token that can write.
  propose:
    needs: record
    runs-on: ubuntu-latest
    permissions:
      contents: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v6
      - uses: actions/download-artifact@v7
        with:
          name: baselines
          path: baselines
      - name: Open a pull request
        env:
          GH_TOKEN: ${{ github.token }}
          PRESET: ${{ inputs.preset }}
        run: |
          git switch --create "baselines/$GITHUB_RUN_ID-$GITHUB_RUN_ATTEMPT"
          git add baselines
          git -c user.name="$GITHUB_ACTOR" -c user.email="$GITHUB_ACTOR@users.noreply.github.com" \
            commit --message "Record the baseline of $PRESET"
          git push --set-upstream origin HEAD
          gh pr create --fill --base "$GITHUB_REF_NAME"
