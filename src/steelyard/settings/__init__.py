"""Settings: `groups` declares them, and `base` checks them."""
