"""Records what happened to each notification, in slices and the ledger."""
