"""The metered client behind an HTTP server. It has no accounting of its own, and no public name."""
