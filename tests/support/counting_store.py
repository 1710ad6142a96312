from bluefog_lite.net.memory_store import MemoryStore


class CountingStore(MemoryStore):
    """Counts the values that all its users put and read."""

    def __init__(self):
        super().__init__()
        self.writes = self.reads = 0

    def put(self, topic, key, value):
        self.writes += 1
        super().put(topic, key, value)

    def get(self, topic, key):
        self.reads += 1
        return super().get(topic, key)

    def read_all(self, topic):
        values = super().read_all(topic)
        self.reads += len(values)
        return values
