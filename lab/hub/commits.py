"""A bare git repository, changed as GitHub's API changes one."""

import time
from collections.abc import Iterator
from pathlib import Path

from dulwich.index import commit_tree
from dulwich.object_store import iter_tree_contents, tree_lookup_path
from dulwich.objects import Blob, Commit, Tree
from dulwich.repo import Repo

REGULAR = 0o100644


class Git:
    """Ids are text."""

    def __init__(self, path: Path) -> None:
        path.mkdir(parents=True)
        self.path, self._repo = path, Repo.init_bare(str(path))
        self._repo.refs.set_symbolic_ref(b"HEAD", b"refs/heads/main")

    def __getitem__(self, sha: str):
        return self._repo[sha.encode()]

    @property
    def branches(self) -> dict[str, str]:
        return {name.decode(): sha.decode() for name, sha in self._repo.refs.as_dict(b"refs/heads").items()}

    def move(self, branch: str, sha: str | None) -> None:
        name = f"refs/heads/{branch}".encode()
        if sha:
            self._repo.refs[name] = self[sha].id
        else:
            del self._repo.refs[name]

    def resolve(self, name: str) -> str:
        return self.branches.get("main" if name == "HEAD" else name) or self[name].id.decode()

    def history(self, name: str) -> Iterator[str]:
        """The newest first."""
        walker = self._repo.get_walker([self.resolve(name).encode()], order="topo")
        return (entry.commit.id.decode() for entry in walker)

    def message(self, name: str) -> str:
        return self[self.resolve(name)].message.decode()

    def tree_of(self, name: str) -> str:
        return self[self.resolve(name)].tree.decode()

    def entries(self, tree: str | None) -> dict[str, tuple[int, str]]:
        found = iter_tree_contents(self._repo.object_store, tree and tree.encode())
        return {each.path.decode(): (each.mode, each.sha.decode()) for each in found}

    def files(self, name: str) -> dict[str, bytes]:
        return {path: self[sha].data for path, (_, sha) in self.entries(self.tree_of(name)).items()}

    def at(self, name: str, path: str) -> tuple[str, str] | None:
        """Its type and id."""
        tree = self.tree_of(name).encode()
        try:
            sha = tree_lookup_path(self._repo.__getitem__, tree, path.encode())[1].decode()
        except Exception:  # nothing there, or a file on the way
            return None
        return "Tree" if isinstance(self[sha], Tree) else "Blob", sha

    def blob(self, content: bytes) -> str:
        self._repo.object_store.add_object(blob := Blob.from_string(content))
        return blob.id.decode()

    def tree(self, base: str | None, changes: dict[str, tuple[int, str] | None]) -> str:
        entries = self.entries(base)
        for path in (path for path, entry in changes.items() if entry is None):
            del entries[path]
        entries |= {path: entry for path, entry in changes.items() if entry}
        listed = [(path.encode(), sha.encode(), mode) for path, (mode, sha) in entries.items()]
        return commit_tree(self._repo.object_store, listed).decode()

    def commit(self, tree: str, parents: list[str], message: str, author: str) -> str:
        made = Commit()
        made.tree, made.parents, made.message = self[tree].id, [self[each].id for each in parents], message.encode()
        made.author = made.committer = f"{author} <{author}@users.noreply.github.com>".encode()
        made.author_time = made.commit_time = int(time.time())
        made.author_timezone = made.commit_timezone = 0
        self._repo.object_store.add_object(made)
        return made.id.decode()

    def add(self, branch: str, files: dict[str, bytes | None], message: str = "Change", author: str = "octocat") -> str:
        """A commit on that branch, which starts from main if it is new. None deletes a file."""
        parent = self.branches.get(branch) or self.branches.get("main")
        changes = {path: None if content is None else (REGULAR, self.blob(content)) for path, content in files.items()}
        tree = self.tree(parent and self.tree_of(parent), changes)
        self.move(branch, sha := self.commit(tree, [parent] if parent else [], message, author))
        return sha
