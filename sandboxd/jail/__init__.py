"""Planning a jail as the caller, and building it as root."""
