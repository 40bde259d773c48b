"""Programs that are copied into the jail. Each runs alone, on the system's Python and its standard library."""
