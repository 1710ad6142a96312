"""Update rules. Each says what one step does, and knows nothing of buckets, hooks or transports."""
