"""Running a real federation: keys, Flower's SuperLink, and nginx in front of it."""
