"""Rules on single requests, and credentials added to them. Only `session`, `driver` and `tls` load mitmproxy."""
