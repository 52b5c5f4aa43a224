"""Arrays on several devices."""
