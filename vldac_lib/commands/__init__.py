"""Links to the top-level scripts, which a wheel holds as copies."""
