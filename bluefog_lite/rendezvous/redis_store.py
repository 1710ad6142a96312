"""The store on a Redis server, in which each topic is a hash.

A server that is short of memory may evict any key that has an expiry, so a topic in use has none.
Instead, an *index* records when each topic was last written. A store that begins to write gives an
expiry to the topics that earlier jobs have abandoned.
"""

import contextlib
import logging
import math
import ssl
import time
from collections.abc import Iterator
from typing import Any

from bluefog_lite.errors import BluefogError

logger = logging.getLogger(__name__)

_INDEX = "bluefog:topics"
_ABANDONED_AFTER_SECONDS = 3600
_TIMEOUT_SECONDS = 10.0
_FAILOVER_SECONDS = 60.0

_Command = tuple[str | bytes | float, ...]


class RedisStore:
    """A `Store` on the Redis server at `url`. `place` is that URL without any password."""

    def __init__(self, url: str, place: str) -> None:
        self.place = place
        try:
            import redis
            from redis.backoff import NoBackoff
            from redis.retry import Retry
        except ImportError:
            raise BluefogError("a redis:// store needs its client: pip install redis") from None
        options: dict[str, Any] = {"socket_timeout": _TIMEOUT_SECONDS}
        if url.startswith("rediss:") and "ssl_cert_reqs=none" not in url:
            options["ssl_check_hostname"] = True  # Before redis-py 6, the default was False.
        self._errors = redis.exceptions
        self._client: Any = redis.Redis.from_url(url, retry=Retry(NoBackoff(), 0), **options)
        self._has_written = False
        self._read_only_since = math.inf

    def put(self, topic: str, key: str, value: bytes) -> None:
        self._write("HSET", topic, key, value)

    def claim(self, topic: str, key: str, value: bytes) -> None:
        self._write("HSETNX", topic, key, value)

    def get(self, topic: str, key: str) -> bytes | None:
        value: bytes | None = self._read("HGET", topic, key)
        return value

    def read_all(self, topic: str) -> dict[str, bytes]:
        return {key.decode(): value for key, value in self._read("HGETALL", topic).items()}

    def delete(self, topic: str, key: str) -> None:
        if not self._run(("HDEL", topic, key), ("EXISTS", topic)):
            self._run(("ZREM", _INDEX, topic))

    def close(self) -> None:
        self._client.close()

    def warn_if_it_evicts(self) -> None:
        """Log a warning if the server may evict even the keys that have no expiry."""
        with contextlib.suppress(ConnectionError, BluefogError):  # INFO may be forbidden.
            memory = self._run(("INFO", "memory"))
            if memory.get("maxmemory") and "allkeys" in memory.get("maxmemory_policy", ""):
                logger.warning(
                    "bf.init: %s may evict this job's record, and the job would then end at its "
                    "next loss. Change the server's maxmemory-policy from %s to a volatile one.",
                    *(self.place, memory["maxmemory_policy"]),
                )

    def _read(self, *command: str) -> Any:
        # A replica may be out of date. PERSIST changes nothing here, but a replica refuses it.
        return self._run(("PERSIST", _INDEX), command)

    def _write(self, command: str, topic: str, key: str, value: bytes) -> None:
        if not self._has_written:
            self._expire_abandoned_topics()
            self._has_written = True
        record_the_time = ("ZADD", _INDEX, time.time(), topic)
        self._run((command, topic, key, value), ("PERSIST", topic), record_the_time)

    def _expire_abandoned_topics(self) -> None:
        """A wrong clock does no harm, because a job that still runs writes again in time."""
        long_ago = time.time() - _ABANDONED_AFTER_SECONDS
        for topic in self._run(("ZRANGEBYSCORE", _INDEX, 0, long_ago, "LIMIT", 0, 100)):
            self._run(("EXPIRE", topic, _ABANDONED_AFTER_SECONDS), ("ZREM", _INDEX, topic))

    def _run(self, *commands: _Command) -> Any:
        """Send the commands in one round trip, and return the reply to the last.

        After a failover, the connection is closed or leads to a replica, while the server's address
        leads to the new primary. So the commands get a second try, which is safe for all of them.
        """
        with self._translate_errors():
            with contextlib.suppress(self._errors.ReadOnlyError, self._errors.ConnectionError):
                return self._send(commands)
            return self._send(commands)

    def _send(self, commands: tuple[_Command, ...]) -> Any:
        pipeline = self._client.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        try:
            replies = pipeline.execute()
        except self._errors.RedisError:
            self._client.connection_pool.disconnect()
            raise
        self._read_only_since = math.inf
        return replies[-1]

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Raise ConnectionError where a retry may help, and BluefogError where it cannot."""
        try:
            yield
        except self._errors.AuthenticationError:
            raise BluefogError(
                f"{self.place} wants another password: give it as redis://:PASSWORD@host:port"
            ) from None
        except (self._errors.ConnectionError, self._errors.TimeoutError) as error:
            if isinstance(cause := error.__context__, ssl.SSLCertVerificationError):
                raise BluefogError(
                    f"the certificate of {self.place} is not accepted: {cause.verify_message}"
                ) from None
            raise ConnectionError(str(error)) from None
        except self._errors.ReadOnlyError:
            self._read_only_since = min(self._read_only_since, time.monotonic())
            if time.monotonic() < self._read_only_since + _FAILOVER_SECONDS:
                raise ConnectionError("it is a read-only replica, as during a failover") from None
            raise BluefogError(
                f"{self.place} is a read-only replica: give the address of the primary"
            ) from None
        except self._errors.ResponseError as error:
            # The client puts the command before the server's words, and it may hold a secret.
            reason = str(error).rpartition("caused error: ")[2]
            if reason.startswith(("NOREPLICAS", "MASTERDOWN", "Link with MASTER", "BUSY")):
                raise ConnectionError(reason) from None
            raise BluefogError(f"{self.place} refuses a command: {reason}") from None
        except Exception as error:  # The client's parser raises many types of exception.
            raise ConnectionError(
                f"it does not answer like Redis, so another program may have the port "
                f"({type(error).__name__})"
            ) from None
