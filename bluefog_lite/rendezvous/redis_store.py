"""A board on a Redis server."""

import contextlib
from collections.abc import Iterator
from typing import Any

from bluefog_lite.errors import BluefogError
from bluefog_lite.rendezvous.stores import NETWORK_SECONDS, WRONG_ANSWER, host_and_port

_REDIS_KEEPS_SECONDS = 3600


class RedisStore:
    """A hash for each topic, which expires by itself."""

    def __init__(self, url: str) -> None:
        self.place = "redis://{}:{}".format(*host_and_port(url, 6379))
        try:
            import redis
            from redis.backoff import NoBackoff
            from redis.retry import Retry
        except ImportError:
            raise BluefogError(
                "a redis:// rendezvous needs its client: pip install redis"
            ) from None
        self._errors = redis.exceptions
        self._client: Any = redis.Redis.from_url(
            url, socket_timeout=NETWORK_SECONDS, retry=Retry(NoBackoff(), 0)
        )

    def put(self, topic: str, key: str, note: bytes) -> None:
        with self._translated():
            self._client.pipeline().hset(topic, key, note).expire(
                topic, _REDIS_KEEPS_SECONDS
            ).execute()

    def claim(self, topic: str, key: str, note: bytes) -> None:
        with self._translated():
            commands = self._client.pipeline().hsetnx(topic, key, note)
            commands.expire(topic, _REDIS_KEEPS_SECONDS).execute()

    def get(self, topic: str, key: str) -> bytes | None:
        with self._translated():
            note: bytes | None = self._client.hget(topic, key)
            return note

    def read_all(self, topic: str) -> dict[str, bytes]:
        with self._translated():
            return {key.decode(): note for key, note in self._client.hgetall(topic).items()}

    def delete(self, topic: str, key: str) -> None:
        with self._translated():
            self._client.hdel(topic, key)

    def close(self) -> None:
        self._client.close()

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except self._errors.AuthenticationError:
            raise BluefogError(
                f"{self.place} wants another password: give it as redis://:PASSWORD@host:port"
            ) from None
        except (self._errors.ConnectionError, self._errors.TimeoutError) as error:
            raise ConnectionError(str(error)) from None
        except self._errors.ResponseError as error:
            raise BluefogError(f"{self.place} refuses a command: {error}") from None
        except Exception as error:  # the client's parser raises many kinds
            raise ConnectionError(f"{WRONG_ANSWER} ({type(error).__name__})") from None
