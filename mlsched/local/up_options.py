"""The options of `mlsched up`. The process manager reads them at each start."""

import msgspec

from mlsched.local.home import Home


class UpOptions(msgspec.Struct, frozen=True):
    nodes: tuple[str, ...]
    cpus: int | None = None
    gpus: int | None = None
    flower: bool = False
    web: bool = False
    #: The host and port on which Redis also listens.
    listen: tuple[str, int] | None = None
    overrides: tuple[str, ...] = ()
    #: A Redis that someone else runs.
    url: str | None = None
    #: Whether `listen` is encrypted with the home's own certificate.
    own_tls: bool = False

    @property
    def division(self) -> tuple[object, ...]:
        """What decides each node's part of the machine."""
        return self.nodes, self.cpus, self.gpus

    @classmethod
    def load(cls, home: Home) -> "UpOptions | None":
        stored = home.read("layout")
        return None if stored is None else msgspec.convert(stored, cls)

    def save(self, home: Home) -> None:
        home.write("layout", msgspec.to_builtins(self))
