# Follows what this repository's agents wrote, learns from maintainers' replies, and closes what has expired.
# It checks nothing out and runs no agent. It fails when an acceptance rate has really dropped.
name: Outcomes

on:
  schedule:
    - cron: "23 * * * *"
  workflow_dispatch:

permissions: {}

concurrency: sandboxd-outcomes

jobs:
  sync:
    # It needs the store of the runners that apply outputs, as the same user: one machine, or a fleet.
    runs-on: [self-hosted, sandboxd]
    timeout-minutes: 45
    permissions:
      contents: read
      # These three write only to close what has expired.
      issues: write
      pull-requests: write
      discussions: write
    env:
      GITHUB_TOKEN: ${{ github.token }}
    steps:
      - run: sandboxd outputs expire
      - run: sandboxd outcomes sync
        if: ${{ !cancelled() }}
      - run: sandboxd outcomes --fail-on-drop
        if: ${{ !cancelled() }}
