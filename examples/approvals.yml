# Sets the commit status `sandboxd/approvals`. Require that status in a ruleset, not this job.
# It checks nothing out and reads no text of the pull request's in a shell, so forks can run nothing here.
name: Approvals

on:
  pull_request_target:
    types: [opened, reopened, synchronize, edited]
  pull_request_review:
    types: [submitted, dismissed]
  # For a review of a fork's pull request, the token cannot write. There, any comment counts again.
  issue_comment:
    types: [created]

permissions:
  contents: read
  pull-requests: read
  statuses: write

jobs:
  count:
    if: >-
      github.event_name == 'pull_request_target'
      || github.event.issue.pull_request
      || github.event.pull_request.head.repo.full_name == github.repository
    # A runner with sandboxd installed. No agent runs, so this needs neither the action nor a daemon.
    runs-on: self-hosted
    timeout-minutes: 10
    concurrency: approvals-${{ github.event.pull_request.number || github.event.issue.number }}
    steps:
      - run: sandboxd outputs approvals --required 1
        env:
          GITHUB_TOKEN: ${{ github.token }}
