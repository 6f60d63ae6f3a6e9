name: pytest-vllmbench
description: Boot a vLLM preset, and fail on a missed threshold, a regression or a changed output.

inputs:
  preset:
    description: The preset to run.
    required: true
  mode:
    description: "`gate` compares with the baseline; `record` writes a new one."
    default: gate
  tests:
    description: The folder or file of tests.
    default: suites/
  baselines:
    description: The folder of baselines. On a pull request it is read from the base branch.
    default: baselines
  boots:
    description: How many boots `record` takes.
    default: "5"
  strict:
    description: Also fail on inconclusive comparisons. What was not checked fails in any case.
    default: "false"
  comment:
    description: "Keep one comment on the pull request up to date. It needs `pull-requests: write`."
    default: "false"
  install:
    description: What pip installs. By default this action's own repository, or else the runner's `vllmbench`.
    default: ""

runs:
  using: composite
  steps:
    - name: Install
      shell: bash
      env:
        INSTALL: ${{ inputs.install }}
      run: |
        if [ -z "$INSTALL" ] && [ -d "$GITHUB_ACTION_PATH/pytest_vllmbench" ]; then
          INSTALL=$GITHUB_ACTION_PATH
        fi
        if [ -n "$INSTALL" ]; then
          python3 -m venv --clear "$RUNNER_TEMP/vllmbench"
          "$RUNNER_TEMP/vllmbench/bin/pip" install --quiet -- "$INSTALL"
          echo "$RUNNER_TEMP/vllmbench/bin" >> "$GITHUB_PATH"
        elif ! command -v vllmbench > /dev/null; then
          echo "::error::vllmbench is not on this runner; set the action's input 'install' to its git URL or a wheel"
          exit 1
        fi

    - name: Measure
      shell: bash
      env:
        PRESET: ${{ inputs.preset }}
        MODE: ${{ inputs.mode }}
        TESTS: ${{ inputs.tests }}
        BASELINES: ${{ inputs.baselines }}
        BOOTS: ${{ inputs.boots }}
        STRICT: ${{ inputs.strict }}
      # `exec`, because a cancel signals only the step's own process.
      run: |
        case "$MODE" in
          record) exec vllmbench record "$PRESET" --boots="$BOOTS" -- "$TESTS" ;;
          gate) ;;
          *) echo "::error::the input 'mode' must be gate or record"; exit 1 ;;
        esac
        if [ -n "${GITHUB_BASE_REF:-}" ]; then
          base=refs/remotes/origin/$GITHUB_BASE_REF
          git rev-parse --quiet --verify "$base" > /dev/null ||
            git fetch --quiet --depth=1 origin "refs/heads/$GITHUB_BASE_REF:$base"
          copy=$(mktemp -d "$RUNNER_TEMP/base.XXXXXX")
          if [ -n "$(git ls-tree "$base" -- "$BASELINES")" ]; then
            git archive "$base" -- "$BASELINES" | tar -x -C "$copy"
          fi
          BASELINES=$copy/$BASELINES
        fi
        options=(--vllmbench-preset="$PRESET" -o vllmbench_baselines="$BASELINES" -o vllmbench_results=.vllmbench)
        if [ "$STRICT" = true ]; then
          options+=(--vllmbench-strict)
        fi
        exec pytest "${options[@]}" --vllmbench-json=.vllmbench/result.json --junitxml=.vllmbench/junit.xml "$TESTS"

    - name: Report
      if: ${{ !cancelled() }}
      shell: bash
      env:
        COMMENT: ${{ inputs.comment }}
        GITHUB_TOKEN: ${{ github.token }}
      run: |
        [ -f .vllmbench/result.json ] || exit 0
        vllmbench report .vllmbench/result.json --output .vllmbench/report.html
        if [ "$COMMENT" = true ]; then
          vllmbench comment .vllmbench/result.json
        fi

    - name: Upload the results
      if: ${{ always() }}
      uses: actions/upload-artifact@v6
      with:
        name: vllmbench-${{ github.job }}-${{ strategy.job-index }}-${{ github.run_attempt }}
        path: .vllmbench
        include-hidden-files: true
