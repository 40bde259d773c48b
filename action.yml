name: sandboxd
description: Run a command in a sandboxd jail, and keep its record. The runner must have sandboxd installed.

inputs:
  run:
    description: A bash script, which runs in the jail.
    required: true
  policy:
    description: A policy file.
  llm:
    description: A model provider. Give its key in the step's `env`.
  allow-domains:
    description: Hosts and ecosystems that may be reached, with commas or line breaks between them.
  max-ai-credits:
    description: A cap on the run's spend, in US cents.
  timeout:
    description: How long the run may take, as in 10m.
  options:
    description: Other options of `sandboxd run`, one a line, as in `--memory 4G`. No quoting is needed or understood.
  working-directory:
    description: The directory to work on.
    default: .

outputs:
  exit-status:
    description: That of `sandboxd run`.
    value: ${{ steps.record.outputs.exit-status }}
  run-id:
    description: Empty if the run was refused.
    value: ${{ steps.record.outputs.run-id }}
  reason:
    description: Why the run ended, as in result.json, or `refused`.
    value: ${{ steps.record.outputs.reason }}
  record:
    description: A directory with events.jsonl, result.json and summary.md. A refused run has only the last.
    value: ${{ steps.jail.outputs.record }}
  summary:
    description: The path of summary.md, which is also the step's job summary.
    value: ${{ steps.record.outputs.summary }}

runs:
  using: composite
  steps:
    # Inputs travel as variables, so that none is ever read as shell text outside the jail.
    - id: jail
      shell: bash
      run: exec bash "$GITHUB_ACTION_PATH/scripts/action" run
      env:
        INPUT_RUN: ${{ inputs.run }}
        INPUT_POLICY: ${{ inputs.policy }}
        INPUT_LLM: ${{ inputs.llm }}
        INPUT_ALLOW_DOMAINS: ${{ inputs.allow-domains }}
        INPUT_MAX_AI_CREDITS: ${{ inputs.max-ai-credits }}
        INPUT_TIMEOUT: ${{ inputs.timeout }}
        INPUT_OPTIONS: ${{ inputs.options }}
        INPUT_WORKING_DIRECTORY: ${{ inputs.working-directory }}
    - id: record
      if: always() && steps.jail.outputs.record != ''
      # By now the agent's changes are in the workspace, where this action or a part of PATH may lie.
      shell: /bin/bash -p {0}
      run: exec /bin/bash -p "$RECORD.sh" report
      env:
        RECORD: ${{ steps.jail.outputs.record }}
        SANDBOXD: ${{ steps.jail.outputs.sandboxd }}
