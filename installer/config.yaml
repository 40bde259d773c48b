# The operator's file: see docs/operator.md. After a change: sudo systemctl reload sandboxd
# It may hold keys, so it must stay root's, with mode 600.

# Records are removed, oldest first, beyond either bound.
retention: {age: 90d, size: 10G}

# A key that no workflow need hold.
# providers:
#   anthropic:
#     key-file: /etc/sandboxd/anthropic.key

# What a run gets unless it says otherwise.
# defaults:
#   timeout: 1h
#   network:
#     upstream-proxy: http://proxy.corp.example:3128

# What no run can exceed.
# ceiling:
#   network:
#     allowed: [github, python, node, "*.corp.example"]
#   memory: 16G
#   devices: ["/dev/nvidia*"]

# For each caller.
# quotas:
#   default: {runs: 4, max-daily-ai-credits: 5000}

# A name for a list of hosts, as in --allow-domains company.
# ecosystems:
#   company: [git.corp.example, packages.corp.example]
