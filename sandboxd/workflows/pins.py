"""The commits of the actions that a lock names. A tag can be moved, and a commit cannot."""

import re

# Newest first. The first of each is the one that our own steps use.
_RELEASES = {
    "actions/cache": {
        "v6.1.0": "55cc8345863c7cc4c66a329aec7e433d2d1c52a9",
        "v4.3.0": "0057852bfaa89a56745cba8c7296529d2fc39830",
    },
    "actions/checkout": {
        "v7.0.1": "3d3c42e5aac5ba805825da76410c181273ba90b1",
        "v7.0.0": "9c091bb21b7c1c1d1991bb908d89e4e9dddfe3e0",
        "v6.0.2": "de0fac2e4500dabe0009e67214ff5f5447ce83dd",
        "v5.0.1": "93cb6efe18208431cddfb8368fd83d5badbf9bfd",
        "v4.3.1": "34e114876b0b11c390a56381ad16ebd13914f8d5",
    },
    "actions/create-github-app-token": {"v3.2.0": "bcd2ba49218906704ab6c1aa796996da409d3eb1"},
    "actions/download-artifact": {
        "v8.0.1": "3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c",
        "v4.3.0": "d3f86a106a0bac45b974a628896c90dbdf5c8093",
    },
    "actions/github-script": {
        "v9.0.0": "3a2844b7e9c422d3c10d287c895573f7108da1b3",
        "v8.0.0": "ed597411d8f924073f98dfc5c65a23a2325f34cd",
        "v7.1.0": "f28e40c7f34bde8b3046d885e986cb6290c5673b",
    },
    "actions/setup-dotnet": {"v6.0.0": "a98b56852c35b8e3190ac28c8c2271da59106c68"},
    "actions/setup-go": {"v7.0.0": "b7ad1dad31e06c5925ef5d2fc7ad053ef454303e"},
    "actions/setup-java": {"v6.0.1": "de7274f081f381c8f8158605e0321c36c376e2e6"},
    "actions/setup-node": {
        "v7.0.0": "820762786026740c76f36085b0efc47a31fe5020",
        "v4.4.0": "49933ea5288caeca8642d1e84afbd3f7d6820020",
    },
    "actions/setup-python": {
        "v7.0.0": "5fda3b95a4ea91299a34e894583c3862153e4b97",
        "v5.6.0": "a26af69be951a213d495a4c3e4e4022e16d87065",
    },
    "actions/upload-artifact": {
        "v7.0.1": "043fb46d1a93c77aae656e7c1c64a875d1fc6a0a",
        "v4.6.2": "ea165f8d65b6e75b540449e92b4886f43607fa02",
    },
    "astral-sh/setup-uv": {"v10.1.0": "bec219d24cd3e171d82865faccec33120bb574f4"},
    "denoland/setup-deno": {"v2.0.5": "22d081ff2d3a40755e97629de92e3bcbfa7cf2ed"},
    "erlef/setup-beam": {"v1.24.1": "54075bcc5e249e4758d363f27d099f55d843f124"},
    "haskell-actions/setup": {"v2.11.0": "cd0d9bdd65b20557f41bea4dbe43d0b5fbbfe553"},
    "oven-sh/setup-bun": {"v2.2.0": "0c5077e51419868618aeaa5fe8019c62421857d6"},
    "ruby/setup-ruby": {"v1.323.0": "984c0c890880bbf811283d6f09c4607c62d210a4"},
    "super-linter/super-linter": {
        "v8.7.0": "4ce20838b8ab83717e78138c5b3a1407148e0918",
        "v8.5.0": "61abc07d755095a68f4987d1c2c3d1d64408f1f9",
    },
}
_TAGS = {commit: tag for releases in _RELEASES.values() for tag, commit in releases.items()}


def pin(uses: str) -> str:
    """With no tag, the newest release; with one such as v4, the newest under it. An unknown one is left as it is."""
    action, _, wanted = uses.partition("@")
    for tag, commit in _RELEASES.get("/".join(action.lower().split("/")[:2]), {}).items():
        if not wanted or f"{tag}.".startswith(f"{wanted}."):
            return f"{action}@{commit}"
    return uses


def tag_of(uses: str) -> str | None:
    return _TAGS.get(uses.partition("@")[2])


def is_pinned(uses: str) -> bool:
    return uses.startswith("./") or bool(re.search(r"@([0-9a-f]{40}|sha256:[0-9a-f]{64})\Z", uses))
