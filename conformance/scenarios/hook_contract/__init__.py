"""What a hook may rely on in any loop: hookcore's own, and each host's."""
