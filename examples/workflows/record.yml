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
      set:
        description: A dotted preset key to override, as KEY=VALUE
      accept:
        description: In place of a whole recording, accept what changed in the workflow run with this id

permissions:
  contents: read

concurrency: vllmbench-record-${{ inputs.preset }}

jobs:
  record:
    runs-on: [self-hosted, linux]
    timeout-minutes: 720
    permissions:
      contents: read
      actions: read # for the results of the run to accept
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - if: inputs.accept
        uses: actions/download-artifact@v7
        with:
          run-id: ${{ inputs.accept }}
          github-token: ${{ github.token }}
          pattern: vllmbench-${{ inputs.preset }}--*
          path: .vllmbench/attempts
      - name: Take its last attempt
        if: inputs.accept
        run: cp "$(find .vllmbench/attempts -maxdepth 2 -name result.json | sort -V | tail -n 1)" .vllmbench/result.json
      - uses: ./.github/actions/vllmbench
        with:
          mode: ${{ inputs.accept && 'accept' || 'record' }}
          set: ${{ inputs.set }}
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
      - name: Add it to this branch, or from the default branch open a pull request
        env:
          GH_TOKEN: ${{ github.token }}
          PRESET: ${{ inputs.preset }}
          DEFAULT_BRANCH: ${{ github.event.repository.default_branch }}
        run: |
          if [ "$GITHUB_REF_NAME" = "$DEFAULT_BRANCH" ]; then
            git switch --create "baselines/$GITHUB_RUN_ID-$GITHUB_RUN_ATTEMPT"
          fi
          git add baselines
          git -c user.name="$GITHUB_ACTOR" -c user.email="$GITHUB_ACTOR@users.noreply.github.com" \
            commit --message "Record the baseline of $PRESET"
          git push --set-upstream origin HEAD
          if [ "$GITHUB_REF_NAME" = "$DEFAULT_BRANCH" ]; then
            gh pr create --fill --base "$GITHUB_REF_NAME"
          fi
