"""How sandboxd's processes start, talk to the daemon and give up privileges."""
