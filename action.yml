name: pytest-vllmbench
description: Boot a vLLM preset, and fail on a missed threshold, a regression or a changed output.

inputs:
  preset:
    description: The preset to run. Every mode but `changes` needs it.
    default: ""
  mode:
    description: >-
      `gate` compares with the baseline, `record` writes a new one, and `accept` takes what changed in `run` into it.
      `changes` only sets the output `relevant`, and needs no GPU.
    default: gate
  tests:
    description: The folder or file of tests.
    default: suites/
  baselines:
    description: The folder of baselines. On a pull request the base branch's baselines and rules judge, unless it has the label accept-baseline.
    default: baselines
  set:
    description: Dotted preset keys to override, with one KEY=VALUE on each line.
    default: ""
  boots:
    description: How many boots `record` takes.
    default: "5"
  run:
    description: The result JSON that `accept` takes.
    default: .vllmbench/result.json
  strict:
    description: Also fail on inconclusive comparisons. What was not checked fails in any case.
    default: "false"
  comment:
    description: "Keep one comment on the pull request up to date. It needs `pull-requests: write`."
    default: "false"
  ignore:
    description: >-
      Globs, one on each line. A pull request that changes only such files is not measured.
      Markdown in the folder `tests` is measured in any case, unless it is a README, since it may be a prompt.
    default: |
      **/*.md
      docs/**/*.png
      LICENSE*
  install:
    description: What pip installs. By default this action's own repository, or else the runner's `vllmbench`.
    default: ""
  requirements:
    description: A requirements file of what your tests import. It is installed beside this plugin.
    default: ""

outputs:
  relevant:
    description: "`false` if the pull request changes only files that `ignore` matches."
    value: ${{ steps.scope.outputs.relevant }}

runs:
  using: composite
  steps:
    - name: See what changed
      id: scope
      shell: bash
      env:
        PRESET: ${{ inputs.preset }}
        MODE: ${{ inputs.mode }}
        BASELINES: ${{ inputs.baselines }}
        IGNORE: ${{ inputs.ignore }}
        TESTS: ${{ inputs.tests }}
        QUEUE_BASE: ${{ github.event.merge_group.base_sha }}
      run: |
        case "$MODE" in
          gate | record | accept) [ -n "$PRESET" ] || { echo "::error::the input 'preset' is missing"; exit 1; } ;;
          changes) ;;
          *) echo "::error::the input 'mode' must be gate, record, accept or changes"; exit 1 ;;
        esac
        relevant=true
        base=
        if [ -n "$QUEUE_BASE" ] && [[ "$MODE" = gate || "$MODE" = changes ]]; then
          base=$QUEUE_BASE
          git cat-file -e "$base" 2> /dev/null || git fetch --quiet --depth=1 origin "$base"
        elif [ -n "${GITHUB_BASE_REF:-}" ] && [[ "$MODE" = gate || "$MODE" = changes ]]; then
          base=refs/remotes/origin/$GITHUB_BASE_REF
          git rev-parse --quiet --verify "$base" > /dev/null ||
            git fetch --quiet --depth=1 origin "refs/heads/$GITHUB_BASE_REF:$base"
          # A re-run has its old merge commit, so the base is that commit's first parent, and not today's tip.
          read -r first second _ <<< "$(git cat-file -p HEAD | sed -n '/^$/q; s/^parent //p' | tr '\n' ' ')"
          if [ -n "$second" ]; then
            if [[ "${GITHUB_REF:-}" = refs/pull/*/merge && "${GITHUB_SHA:-}" = "$(git rev-parse HEAD)" ]]; then
              git cat-file -e "$first" 2> /dev/null || git fetch --quiet --depth=1 origin "$first"
              base=$first
            elif git merge-base --is-ancestor "$first" "$base" 2> /dev/null; then
              base=$(git merge-base HEAD "$base")
            fi
          fi
        fi
        if [ -n "$base" ]; then
          ignored=()
          while read -r pattern; do
            [ -z "$pattern" ] || ignored+=(":(top,glob,exclude)$pattern")
          done <<< "$IGNORE"
          changed=$(git diff --name-only "$base" HEAD -- :/ "${ignored[@]}")
          besides=$(git diff --name-only "$base" HEAD -- :/ "${ignored[@]}" ":(literal,exclude)$BASELINES")
          if [ -d "$TESTS" ] && ! [ "$TESTS" -ef . ]; then
            prompts=$(git diff --name-only "$base" HEAD -- ":(glob)${TESTS%/}/**/*.md" ":(glob,exclude)**/README.md")
            changed+=$prompts
            besides+=$prompts
          fi
          if [ -z "$changed" ] && ! git diff --quiet "$base" HEAD; then
            relevant=false
            echo "Nothing was measured: this pull request changes only files that the input \`ignore\` matches." |
              tee -a "$GITHUB_STEP_SUMMARY"
          elif [ -n "$changed" ] && [ -z "$besides" ]; then
            echo "only-baselines=true" >> "$GITHUB_OUTPUT"
          fi
          echo "base=$(git rev-parse "$base")" >> "$GITHUB_OUTPUT"
        fi
        echo "relevant=$relevant" >> "$GITHUB_OUTPUT"
        if [ "$relevant" = true ] && [ "$MODE" != changes ]; then
          echo "measure=true" >> "$GITHUB_OUTPUT"
          echo "artifact=vllmbench-${PRESET//[^[:alnum:]._-]/_}--${GITHUB_RUN_ATTEMPT:-1}-$RANDOM$RANDOM" >> "$GITHUB_OUTPUT"
        fi

    # Into an environment of its own, which is never put on PATH: a preset's `python3` or `vllm` stays yours.
    - name: Install
      id: install
      if: ${{ steps.scope.outputs.measure == 'true' }}
      shell: bash
      env:
        INSTALL: ${{ inputs.install }}
        REQUIREMENTS: ${{ inputs.requirements }}
      run: |
        if [ -z "$INSTALL" ] && [ -d "$GITHUB_ACTION_PATH/pytest_vllmbench" ]; then
          INSTALL=$GITHUB_ACTION_PATH
        fi
        if [ -n "$INSTALL" ]; then
          python3 -m venv --clear "$RUNNER_TEMP/vllmbench"
          "$RUNNER_TEMP/vllmbench/bin/pip" install --quiet ${REQUIREMENTS:+--requirement="$REQUIREMENTS"} -- "$INSTALL"
          program=$RUNNER_TEMP/vllmbench/bin/vllmbench
        elif [ -n "$REQUIREMENTS" ]; then
          echo "::error::the input 'requirements' needs 'install' too, since the runner's own Python is never changed"
          exit 1
        elif ! program=$(command -v vllmbench); then
          echo "::error::vllmbench is not on this runner; set the action's input 'install' to its git URL or a wheel"
          exit 1
        fi
        echo "program=$program" >> "$GITHUB_OUTPUT"

    # A step of its own, so that the server and your tests never inherit the token.
    - name: See who added the label
      id: label
      if: ${{ steps.scope.outputs.measure == 'true' && steps.scope.outputs.base != '' }}
      shell: bash
      env:
        PROGRAM: ${{ steps.install.outputs.program }}
        GITHUB_TOKEN: ${{ github.token }}
        QUEUE_REF: ${{ github.event.merge_group.head_ref }}
      run: |
        # The merge queue's event has no labels, so its pull request is fetched to stand in for it.
        if [[ "$QUEUE_REF" =~ /pr-([0-9]+)-[0-9a-f]+$ ]]; then
          url=$GITHUB_API_URL/repos/$GITHUB_REPOSITORY/pulls/${BASH_REMATCH[1]}
          if pull=$(curl --silent --show-error --fail --retry 3 --header @- "$url" <<< "authorization: Bearer $GITHUB_TOKEN"); then
            GITHUB_EVENT_PATH=$(mktemp "$RUNNER_TEMP/event.XXXXXX")
            printf '{"pull_request": %s}' "$pull" > "$GITHUB_EVENT_PATH"
            echo "event=$GITHUB_EVENT_PATH" >> "$GITHUB_OUTPUT"
          else
            echo "::warning::the labels were not read, so none counts; the job needs curl and \`pull-requests: read\`"
          fi
        fi
        echo "login=$("$PROGRAM" labeller || true)" >> "$GITHUB_OUTPUT"

    - name: Measure
      if: ${{ steps.scope.outputs.measure == 'true' }}
      shell: bash
      # Each name has this prefix, since the server and your tests inherit them.
      env:
        VLLMBENCH_IN_PROGRAM: ${{ steps.install.outputs.program }}
        VLLMBENCH_IN_BASE: ${{ steps.scope.outputs.base }}
        VLLMBENCH_IN_ONLY_BASELINES: ${{ steps.scope.outputs.only-baselines }}
        VLLMBENCH_IN_LABELLER: ${{ steps.label.outputs.login }}
        VLLMBENCH_IN_EVENT: ${{ steps.label.outputs.event }}
        VLLMBENCH_IN_PRESET: ${{ inputs.preset }}
        VLLMBENCH_IN_MODE: ${{ inputs.mode }}
        VLLMBENCH_IN_TESTS: ${{ inputs.tests }}
        VLLMBENCH_IN_BASELINES: ${{ inputs.baselines }}
        VLLMBENCH_IN_SET: ${{ inputs.set }}
        VLLMBENCH_IN_BOOTS: ${{ inputs.boots }}
        VLLMBENCH_IN_RUN: ${{ inputs.run }}
        VLLMBENCH_IN_STRICT: ${{ inputs.strict }}
      # `exec`, because a cancel signals only the step's own process.
      run: |
        program=$VLLMBENCH_IN_PROGRAM preset=$VLLMBENCH_IN_PRESET baselines=$VLLMBENCH_IN_BASELINES
        options=(-o vllmbench_baselines="$baselines" -o vllmbench_results=.vllmbench)
        [ -z "$VLLMBENCH_IN_EVENT" ] || export GITHUB_EVENT_PATH=$VLLMBENCH_IN_EVENT
        settings=()
        while read -r setting; do
          [ -z "$setting" ] || settings+=("$setting")
        done <<< "$VLLMBENCH_IN_SET"
        if [ "$VLLMBENCH_IN_MODE" = accept ]; then
          exec "$program" accept "$VLLMBENCH_IN_RUN" --preset="$preset" "${settings[@]/#/--set=}" -- "${options[@]}"
        fi
        rm -f .vllmbench/result.json .vllmbench/report.html .vllmbench/junit.xml # of an earlier use in this job
        if [ "$VLLMBENCH_IN_MODE" = record ]; then
          exec "$program" record "$preset" --boots="$VLLMBENCH_IN_BOOTS" "${settings[@]/#/--set=}" -- "$VLLMBENCH_IN_TESTS" "${options[@]}"
        fi
        if [ -n "$VLLMBENCH_IN_BASE" ]; then
          copy=$(mktemp -d "$RUNNER_TEMP/base.XXXXXX")
          if [ -n "$(git ls-tree "$VLLMBENCH_IN_BASE" -- "$baselines")" ]; then
            git archive "$VLLMBENCH_IN_BASE" -- "$baselines" | tar -x -C "$copy"
          fi
          options+=(--vllmbench-base="$copy/$baselines" --vllmbench-base-commit="$VLLMBENCH_IN_BASE")
          options+=(${VLLMBENCH_IN_ONLY_BASELINES:+--vllmbench-only-baselines})
        fi
        if [ "$VLLMBENCH_IN_STRICT" = true ]; then
          options+=(--vllmbench-strict)
        fi
        exec "$program" pytest -- --vllmbench-preset="$preset" "${settings[@]/#/--vllmbench-set=}" "${options[@]}" \
          --vllmbench-json=.vllmbench/result.json --junitxml=.vllmbench/junit.xml "$VLLMBENCH_IN_TESTS"

    # The verdict is the gate's alone, so what fails here only warns.
    - name: Report
      if: ${{ !cancelled() && inputs.mode == 'gate' && steps.install.outputs.program != '' }}
      shell: bash
      env:
        PROGRAM: ${{ steps.install.outputs.program }}
        COMMENT: ${{ inputs.comment }}
        GITHUB_TOKEN: ${{ github.token }}
      run: |
        [ -f .vllmbench/result.json ] || exit 0
        "$PROGRAM" report .vllmbench/result.json --output .vllmbench/report.html || echo "::warning::the report was not made"
        if [ "$COMMENT" = true ]; then
          "$PROGRAM" comment .vllmbench/result.json || echo "::warning::the comment was not posted; the job summary has the verdict"
        fi

    - name: Upload the results
      if: ${{ always() && steps.scope.outputs.measure == 'true' }}
      uses: actions/upload-artifact@v6
      with:
        name: ${{ steps.scope.outputs.artifact }}
        path: .vllmbench
        include-hidden-files: true
