"""Result formats of other tools."""
