"""GitHub's tools, and `gh`, as an agent may use them: reads only, of what the policy allows, less strangers' text."""
