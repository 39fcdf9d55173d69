"""How a process fares: its exceptions, its exits and where it stands."""
