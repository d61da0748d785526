"""Run an unmodified script in a sandboxed process that cannot modify the user's files."""
