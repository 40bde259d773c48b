"""The daemon: HTTP and JSON on a Unix socket."""

GROUP = "sandboxd"
