"""Membership tests over several containers."""

from collections.abc import Container


class ContainerUnion:
    """The union of containers that cannot be enumerated, such as tombstones."""

    def __init__(self, *containers: Container[str]) -> None:
        self._containers = containers

    def __contains__(self, value: object) -> bool:
        return any(value in container for container in self._containers)
