"""Files, sockets and background work that several layers need."""
