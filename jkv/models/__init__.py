"""One Flax decoder, a short description per family, and checkpoint reading and writing."""
