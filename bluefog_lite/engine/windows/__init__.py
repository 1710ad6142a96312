"""One-sided operations: a rank writes to, or reads from, another that takes no part."""
