"""The scenarios, by subject. Each is written once, against a `Kit`."""
