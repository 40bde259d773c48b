"""The egress firewall. It takes listening sockets, a policy and an event sink, and knows nothing of jails."""
