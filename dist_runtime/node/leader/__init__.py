"""The leader: the part of the first supervisor that decides for the whole job."""
