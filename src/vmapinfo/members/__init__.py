"""Works on the members of stacks: as real modules, one at a time, or as statistics."""
