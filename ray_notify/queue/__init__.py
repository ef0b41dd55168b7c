"""The queue in Postgres: its rows, who owns them, and the messages that wake the dispatcher."""
