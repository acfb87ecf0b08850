"""What our processes say to each other, and the facts that they must all work out alike."""
