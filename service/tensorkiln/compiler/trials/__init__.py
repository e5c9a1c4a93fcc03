"""What the original answers, and whether something else answers the same."""
