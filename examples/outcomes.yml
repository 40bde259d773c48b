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
    # Use your workflows' `runs-on`, whose default this is: it needs their store, and to be the same user.
    runs-on: self-hosted
    timeout-minutes: 45
    permissions:
      contents: read
      # These three write only to close what has expired.
      issues: write
      pull-requests: write
      discussions: write
    env:
      # If your workflows write with a `github-token`, give that one: only what its account opened is closed.
      GITHUB_TOKEN: ${{ github.token }}
    steps:
      - run: sandboxd outputs expire
      - run: sandboxd outcomes sync
        if: ${{ !cancelled() }}
      - run: sandboxd outcomes --fail-on-drop
        if: ${{ !cancelled() }}
