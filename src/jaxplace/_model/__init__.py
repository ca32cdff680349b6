"""What the other packages say to each other: sites, events, programs, steps and findings. Plain data."""
