"""Optional links to other systems. Each is a module that is imported by name."""
