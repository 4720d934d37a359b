"""Pure decisions: when to pack and to refit, what to pin, and which tokens count."""
