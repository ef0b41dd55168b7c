"""One parser for each kind of value. Errors never repeat the value, which may be a secret."""
