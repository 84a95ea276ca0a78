"""The formats in which models write thoughts and tool calls, one file for each family."""
