"""Push, email and SMS on Ray: the server. Applications import `ray_notify_client`."""
