"""Every patch of another package, and what differs between the releases that we support."""
