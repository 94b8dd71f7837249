"""What every framework shares: the arguments, their serialised form and the native library."""
