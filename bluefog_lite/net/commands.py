"""What a rank and its gateway send each other on their channel.

Each message is a header and a body. A large payload normally stays in the rank's pool, whose file
the gateway reads and writes, and a command only gives its offset there. If a command has a token,
the gateway returns that with DONE when it no longer needs the memory.
"""

import struct

from bluefog_lite.net.records import MAX_BODY_BYTES

HEADER = struct.Struct("<BIQQqQ")  # The kind, the peer, the stream, the token, offset and length.
LONGEST = HEADER.size + MAX_BODY_BYTES

FRAME = 1  # This kind goes both ways.

# From the rank.
ADD_PEER = 2  # The body is the peer's card, as JSON.
CONNECT = 3  # Listen to the peer's heartbeat, even if nothing is sent to it.
SEND = 4
RECEIVE = 5
FORGET = 6
CLOSE = 7  # The rank leaves in good order. If it only closes the channel, it has failed.

# From the gateway.
READY = 8
DONE = 9
PART = 10  # The next bytes for a RECEIVE whose offset is `IN_BODY`.
GONE = 11  # The peer's rank has left or died. No frame of it follows.
CONNECTED = 12  # The body describes the route of a new connection.
UNREACHABLE = 13  # The body is an `Outage`, as JSON. It is repeated while that lasts.
FAILED = 14  # The body is the traceback of an error in the gateway.
TIMING = 15  # The body is a `LinkTiming`, as JSON.

# These stand in for an offset in the pool.
IN_BODY = -1
DISCARD = -2
