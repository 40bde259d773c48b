"""The services that hold credentials. Each takes sockets, a policy and an event sink."""
