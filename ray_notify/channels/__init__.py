"""One file for each channel, implementing `base.ChannelDefinition` and listed in `registry`."""
