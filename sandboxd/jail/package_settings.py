"""The caller's settings for package managers, as the jail's home shows them."""

from sandboxd.jail.site import Site


def for_home(site: Site) -> dict[str, str]:
    return {}
