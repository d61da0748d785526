"""The `parity` command. Subcommands import their implementation lazily, for a fast start-up."""
