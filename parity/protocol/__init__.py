"""The data types that the commands, the two sides and their processes exchange."""
