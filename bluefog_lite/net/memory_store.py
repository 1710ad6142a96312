"""A store in a dictionary, which a hub serves, and which simulated ranks share."""

from typing import AnyStr, Generic

OPERATIONS = ("put", "claim", "get", "read_all", "delete")


class MemoryStore(Generic[AnyStr]):
    """It has the methods of a `Store`, for one caller at a time. A hub keeps the values as text."""

    place = "of the simulation"

    def __init__(self) -> None:
        self._topics: dict[str, dict[str, AnyStr]] = {}

    def put(self, topic: str, key: str, value: AnyStr) -> None:
        self._topics.setdefault(topic, {})[key] = value

    def claim(self, topic: str, key: str, value: AnyStr) -> None:
        self._topics.setdefault(topic, {}).setdefault(key, value)

    def get(self, topic: str, key: str) -> AnyStr | None:
        return self._topics.get(topic, {}).get(key)

    def read_all(self, topic: str) -> dict[str, AnyStr]:
        return dict(self._topics.get(topic, {}))

    def delete(self, topic: str, key: str) -> None:
        self._topics.get(topic, {}).pop(key, None)
        if not self._topics.get(topic):
            self._topics.pop(topic, None)

    def close(self) -> None:
        pass
