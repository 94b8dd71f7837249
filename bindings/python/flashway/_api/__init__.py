"""The calls and tools that `flashway` exports, for any kind of array."""
