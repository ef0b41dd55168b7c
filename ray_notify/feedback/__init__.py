"""Receipts, callbacks, inbound texts and unsubscribe links, and the webhooks that report them."""
