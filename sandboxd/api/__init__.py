"""The daemon: HTTP and JSON on a Unix socket."""

GROUP = "sandboxd"
VERSION_HEADER = "Sandboxd-Version"  # of the client, in a request
SOCKET_HEADER = "Sandboxd-Socket"  # in a stream's reply: where its run can be reached, after an upgrade too
