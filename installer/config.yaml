# The operator's file: see docs/operator.md. After a change: sudo systemctl reload sandboxd
# It may hold keys, so it must stay root's, with mode 600.

# Records are removed, oldest first, beyond either bound.
# retention: {age: 90d, size: 10G}

# A key that no workflow need hold.
# providers:
#   anthropic:
#     key-file: /etc/sandboxd/anthropic.key

# What a run gets unless it says otherwise.
# defaults:
#   network:
#     upstream-proxy: http://proxy.corp.example:3128

# What no run can exceed.
# ceiling:
#   devices: ["/dev/nvidia*"]

# A name for a list of hosts, as in --allow-domains company.
# ecosystems:
#   company: [git.corp.example, packages.corp.example]
