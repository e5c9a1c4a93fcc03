"""What a compile records for people to look at: graphs, passes, a profile, optimizer state."""
