"""The kits of hookcore's own trainers."""
