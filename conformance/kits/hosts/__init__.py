"""The kits of other people's trainers."""
