"""One gateway actor, without Ray: mailbox, gate, daily quota, sender and recorder."""
