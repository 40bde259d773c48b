"""The command that packs an agent's commits. It runs in the jail, so what it prints is the agent's word."""

from sandboxd.outputs.code.checkout import start_of

__all__ = ["COMMAND", "request", "start_of"]

_SCRIPT = r"""
set -euo pipefail
export GIT_NO_REPLACE_OBJECTS=1 GIT_OPTIONAL_LOCKS=0
fail() { echo "$*" >&2; exit 1; }
for name in branch start onto is_new_branch; do IFS= read -r -d '' "$name"; done

git rev-parse --git-dir >/dev/null || fail "The workspace is not a git checkout, so it has no commits to propose."
[[ $branch && $branch != HEAD ]] && ref=refs/heads/${branch#refs/heads/} || ref=HEAD
if ! tip=$(git rev-parse -q --verify "$ref^{commit}"); then
    [[ $ref != HEAD ]] || fail "Nothing is committed. Run git add and git commit, then call again."
    fail "There is no local branch $branch. Create it with git switch -c, or leave branch out to propose HEAD."
fi

# The commits that the remote is known to have. For a new pull request, only those of its base branch count.
published() {
    if [[ $is_new_branch && $onto ]] && git merge-base "$tip" "refs/remotes/origin/$onto" 2>/dev/null; then return; fi
    echo "$start"
    git rev-parse --remotes
    # A fetch of pull/N/head leaves no remote-tracking ref.
    git log --walk-reflogs --branches --grep-reflog='^fetch' --no-show-signature --format=%H "$tip" 2>/dev/null || true
    for name in FETCH_HEAD shallow; do
        file=$(git rev-parse --git-path $name)
        [[ ! -f $file ]] || while read -r id _; do echo "$id"; done <"$file"
    done
}
commits=$(published | while read -r id; do [[ ! $id ]] || echo "^$id"; done |
    git rev-list --ignore-missing --parents --topo-order "$tip" --stdin)

uncommitted=$(git status --porcelain 2>/dev/null) || true
if [[ ! $commits ]]; then
    [[ ! $uncommitted ]] || fail "The changes are not committed. Run git add and git commit, then call again."
    fail "Nothing is committed on ${branch:-HEAD} that the remote lacks. Commit the changes, or name their branch."
fi
while read -r id base other; do
    [[ ! $other ]] || fail "${id::12} is a merge commit, which cannot be proposed. Use git rebase or git cherry-pick."
    [[ $base ]] || fail "${branch:-HEAD} shares no history with the remote. Commit on top of a fetched branch."
    oldest_parent=$base
done <<<"$commits"
if [[ ! $is_new_branch && $(git for-each-ref --points-at "$oldest_parent" 'refs/remotes/pull/*/merge') ]]; then
    fail "The commits follow GitHub's trial merge. Fetch the pull request's own branch, and cherry-pick them onto it."
fi
[[ ! $uncommitted ]] || echo "Changes that are not committed were left out." >&2

objects() {
    while read -r id parent; do
        git rev-parse "$id" "$parent" "$id^{tree}" "$parent^{tree}"
        git diff-tree -r -t --raw --no-abbrev --no-renames "$parent" "$id" | while read -r from to old new _; do
            [[ $from == :000000 || $from == :160000 ]] || echo "$old"
            [[ $to == 000000 || $to == 160000 ]] || echo "$new"
        done
    done <<<"$commits"
}
printf '# v2 git bundle\n-%s base\n%s HEAD\n\n' "$oldest_parent" "$tip"
objects | git pack-objects -q --stdout --delta-base-offset --threads=1
"""

COMMAND = ["bash", "-p", "-c", _SCRIPT]  # -p: no BASH_ENV, which might print


def request(branch: str | None, start: str | None, onto: str | None, is_new_branch: bool) -> bytes:
    """COMMAND's stdin. `start` was checked out when the run began, and `onto` names the base branch."""
    words = (branch, start, onto, "yes" if is_new_branch else None)
    return b"".join((word or "").replace("\0", "").encode(errors="replace") + b"\0" for word in words)
